"""Imports ONNX Runtime without its telemetry, which is on by default and reports to its makers over the network."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, as the library starts

import onnxruntime

onnxruntime.disable_telemetry_events()  # for Windows, and for a process that had imported it before
