// Shortcuts and the live queue. Every page works without this file.
"use strict";

const REFRESH_MS = 3000;
const TIMEOUT_MS = 10000;
const TYPED_IN = "textarea, select, input:not([type=radio])";

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.isComposing) return;
  const isInField = target.matches(TYPED_IN);
  if (event.altKey) {
    // On a Mac, Option with a letter gives another character, which in a field is meant as text.
    shortcut(isInField || /^[a-z]$/i.test(key) ? key : event.code.replace("Key", ""), event);
  } else if (isInField) {
    if (key === "Escape") target.blur();
  } else if (key === "j" || key === "k") {
    const rows = [...document.querySelectorAll(".row-link")];
    rows[Math.max(rows.indexOf(document.activeElement) + (key === "j" ? 1 : -1), 0)]?.focus();
  } else if (!document.querySelector("form.act")) {
    shortcut(key, event); // Beside a form, a plain letter could be the start of a reason.
  }
});

function shortcut(key, event) {
  const control = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key.toLowerCase());
  if (!control) return;
  event.preventDefault();
  control.focus();
  control.click();
  const field = [...(control.form?.querySelectorAll(".typed :is(input, select, textarea)") ?? [])].find((each) => each.checkVisibility());
  field?.focus();
}

let shown; // As the server sent it: the times in the page are rewritten.

async function refresh(live, pulse) {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.redirected) return location.reload(); // The session has ended.
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.getElementById("live"); // An error page has none, which throws below.
  if (fresh.innerHTML !== shown) {
    shown = fresh.innerHTML;
    const focused = document.activeElement.id;
    live.replaceChildren(...fresh.childNodes);
    document.getElementById(focused)?.focus({ preventScroll: true });
    document.title = page.title;
  }
  show(pulse, true);
}

function show(pulse, connected) {
  const behind = document.querySelector("#stale, #gate-down") !== null;
  const text = connected ? (behind ? "Behind" : "Live") : "Out of date. Reconnecting…";
  if (pulse.textContent !== text) pulse.textContent = text;
  pulse.classList.toggle("stale", behind || !connected);
  pulse.hidden = false;
}

async function keepFresh(live, pulse) {
  show(pulse, true);
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
    await refresh(live, pulse).catch(() => show(pulse, false));
  }
}

const live = document.getElementById("live");
if (live) keepFresh(live, document.getElementById("pulse"));

const unsent = document.getElementById("unsent");
if (unsent) {
  drafts.reviews().then(([latest] = []) => {
    if (latest) unsent.querySelector("a").href = `/reviews/${latest}`;
    unsent.hidden = !latest;
  });
}
