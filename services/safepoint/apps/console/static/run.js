// A long run's page first has only its newest part. This fetches the summary of the whole, and keeps the reader's place.
(async () => {
  const link = document.querySelector("#whole-run");
  if (!link) return;
  const before = document.querySelector(".story-pane");
  if (!scrollY) before.scrollIntoView({ block: "nearest" }); // `autofocus` does so too, but only at the first paint.
  let whole;
  try {
    const response = await fetch(link.href, { signal: AbortSignal.timeout(60_000) });
    whole = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {}
  const columns = whole?.querySelector(".run-columns");
  if (!columns) {
    document.querySelector("#still-reading").textContent = "The rest of this long run could not be read.";
    return;
  }
  const { scrollTop } = before;
  const wasInView = before.getBoundingClientRect().bottom <= innerHeight + 1;
  const hadFocus = document.activeElement === before;
  const after = columns.querySelector(".story-pane");
  after?.removeAttribute("autofocus");
  document.querySelector(".run-columns").replaceWith(columns);
  if (!after) return;
  after.scrollTop = scrollTop;
  if (hadFocus) after.focus({ preventScroll: true });
  if (wasInView) after.scrollIntoView({ block: "nearest" });
})();
