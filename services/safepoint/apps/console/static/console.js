// Shortcuts and the live queue. Every page works without this file.
"use strict";

const REFRESH_MS = 3000;
const TIMEOUT_MS = 10000;

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    (target.form ?? document.querySelector("form.act"))?.requestSubmit();
  } else if (target.matches("textarea, select, input:not([type=radio])")) {
    if (key === "Escape" && !event.isComposing) target.blur();
  } else if (!event.ctrlKey && !event.metaKey && !event.altKey) {
    shortcut(key.toLowerCase(), event);
  }
});

function shortcut(key, event) {
  if (key === "j" || key === "k") {
    const rows = [...document.querySelectorAll(".row-link")];
    rows[Math.max(rows.indexOf(document.activeElement) + (key === "j" ? 1 : -1), 0)]?.focus();
    return;
  }
  const control = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === key);
  if (!control) return;
  event.preventDefault();
  control.click();
  // Into the first field, so that what is typed next is not taken for more shortcuts.
  const fields = [...(control.form?.querySelectorAll(".typed input, textarea") ?? [])];
  const field = fields.find((each) => each.checkVisibility());
  field?.focus();
  if (field?.matches("input")) field.select();
}

// A second submit would only be told that it lost to the first.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches(".act")) return;
  if (form.ariaBusy) event.preventDefault();
  form.ariaBusy = "true";
  setTimeout(() => (form.ariaBusy = null), TIMEOUT_MS);
});

async function refresh(live, pulse) {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.redirected) return location.reload(); // The session has ended.
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.getElementById("live"); // An error page has none, which throws below.
  if (fresh.innerHTML !== live.innerHTML) {
    const focused = document.activeElement.id;
    live.replaceChildren(...fresh.childNodes);
    document.getElementById(focused)?.focus({ preventScroll: true });
    document.title = page.title;
  }
  show(pulse, true);
}

function show(pulse, connected) {
  const behind = document.getElementById("stale") !== null;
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
