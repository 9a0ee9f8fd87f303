"""A run that both libraries of the float32 reference add to."""

import thinklab as tl


def test_a_run_names_each_library_that_generated_for_it(demo, demo_data, tmp_path):
    def recorded(model, problems):
        tl.sweep(model, demo_data[:problems], thinking=[4], response=[2], out=tmp_path, progress=False)
        return tl.load_run(tmp_path).settings["model"]["backend"]

    numpy = tl.load_model("demo", backend="numpy")
    assert recorded(numpy, 1) == "numpy"
    assert recorded(demo, 1) == "numpy"  # nothing was left to generate
    assert recorded(demo, 2) == "numpy+paddle"
    assert recorded(numpy, 3) == "numpy+paddle"
