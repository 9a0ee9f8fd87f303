// A new trace comes with its folds closed. If a long one was open, the page would shrink and leave the screen.
// So for the same sample, the folds above the cut open again, and the cut is brought back.
window.thinklabFolds ??= document.addEventListener("toggle", event => {
  const host = event.target.closest(".thinklab-explorer .thinklab-trace")?.parentElement;
  if (!host || host.thinklabOpened) return;
  const opened = host.thinklabOpened = new Map();
  const folds = trace => [...trace.querySelectorAll("details")].map(fold => [fold.firstChild.textContent.replace(/[\d,]/g, ""), fold]);
  const inResponse = fold => fold.matches(".output > :is(span, details) ~ details");
  new MutationObserver(changes => {
    const old = changes.flatMap(change => [...change.removedNodes]).find(node => node.matches?.(".thinklab-trace"));
    const trace = host.querySelector(".thinklab-trace");
    if (!old || old.dataset.sample != trace?.dataset.sample) return opened.clear();
    for (const [name, fold] of folds(old)) if (!inResponse(fold)) opened.set(name, fold.open);
    for (const [name, fold] of folds(trace)) fold.open = !inResponse(fold) && opened.get(name);
    if (!old.querySelector("[open]") && !trace.querySelector("[open]")) return;
    (trace.querySelector(".output > :is(.cut, .leak, .reply)") ?? trace.querySelector(".output > :last-child"))?.scrollIntoView();
  }).observe(host, {childList: true});
}, true) ?? true;
