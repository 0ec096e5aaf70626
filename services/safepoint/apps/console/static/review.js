// A review's form. It is sent without leaving the page, so that no failure takes the typed text with it.
"use strict";

(() => {
  const SEND_MS = 20000;
  const RENEW_MS = 20000;
  const IDLE_MS = 10 * 60 * 1000;
  const UNKNOWN = "It is not known whether this was saved. Send it again: that is safe, as it cannot count twice.";

  const page = () => document.getElementById("review").dataset;
  const form = () => document.querySelector("form.act");
  const parse = (html) => new DOMParser().parseFromString(html, "text/html");
  const { review } = page();
  let mayHaveSaved = false; // An earlier try got no clear answer.
  let isLeaving = false;

  // Typed text

  const fields = () => [...form().elements].filter((each) => each.name && each.type !== "hidden");

  function keepDraft() {
    const values = fields().filter((each) => each.type !== "radio" || each.checked).map((each) => [each.name, each.value]);
    const typed = fields().filter((each) => each.type !== "radio" && each.value.trim() && each.value !== each.dataset.original);
    const texts = typed.filter((each) => !each.name.endsWith("-type")).map((each) => each.value);
    if (!texts.length && !mayHaveSaved) return drafts.remove(review).then(() => true);
    return drafts.keep(review, { step: form().dataset.step, answers: Number(page().answers), values, texts, mayHaveSaved });
  }

  async function restoreDraft() {
    const draft = await drafts.read(review);
    if (!draft) return;
    const wasSaved = draft.answers < Number(page().answers) || "escalated" in page();
    if (!wasSaved && draft.step === form()?.dataset.step) {
      for (const [name, value] of draft.values) if (form().elements[name]) form().elements[name].value = value;
      if (form().elements.whole?.value) form().elements.whole.closest("details").open = true;
      mayHaveSaved = draft.mayHaveSaved;
      say(mayHaveSaved ? "What you sent has not been saved so far. Here it is: send it again." : "Here is what you had typed. It is not saved yet.", "warn");
      showChanges();
      return;
    }
    drafts.remove(review);
    if (wasSaved || !draft.texts.length) return;
    const card = document.getElementById("unsaved");
    card.querySelector(".said").textContent = draft.texts.join("\n\n");
    card.hidden = false;
  }

  // Lists what an override changes, next to the button that sends it.
  function showChanges() {
    const list = form()?.querySelector(".changes");
    const changed = [...(form()?.querySelectorAll(".typed [data-original]") ?? [])].filter((each) => each.value !== each.dataset.original);
    list?.replaceChildren(...changed.map((each) => Object.assign(document.createElement("li"), {
      textContent: `${each.labels[0].textContent}: from ${each.dataset.original || "nothing"} to ${each.value || "nothing"}`,
    })));
  }

  // Sending

  function say(text, tone, link) {
    const notice = form().querySelector(".answer");
    notice.className = `answer notice ${tone}`;
    notice.replaceChildren(text, ...(link ? [" ", link] : []));
    notice.hidden = false;
  }

  function warn(text, tone, link) {
    say(text, tone, link);
    form().querySelector(".submit").scrollIntoView({ block: "nearest" });
  }

  // A sign-in in another tab may have given the session a new token. It is taken only if that was the same person.
  async function post(address, values) {
    const send = () => fetch(address, {
      method: "POST",
      body: new URLSearchParams({ ...values, csrf: form().elements.csrf.value }),
      headers: { Accept: "application/json, text/html" },
      signal: AbortSignal.timeout(SEND_MS),
    });
    const response = await send();
    if (response.status !== 403) return response;
    const present = parse(await (await fetch("/sign-in", { signal: AbortSignal.timeout(SEND_MS) })).text());
    const token = present.querySelector("[name=csrf]")?.value;
    if (present.body.dataset.person !== document.body.dataset.person || token === form().elements.csrf.value) return response;
    document.querySelectorAll("[name=csrf]").forEach((each) => (each.value = token));
    return send();
  }

  async function submit() {
    const wasInDoubt = mayHaveSaved;
    mayHaveSaved = true;
    const isKept = await keepDraft();
    const response = await post(form().action, Object.fromEntries(new FormData(form())));
    if (response.ok) {
      const { saved } = await response.json();
      isLeaving = true;
      await drafts.remove(review);
      say("Saved.", "good");
      return location.replace(saved);
    }
    const answer = parse(await response.text());
    const problem = answer.getElementById("problem");
    if (!problem || "unknown" in problem.dataset) throw new Error(UNKNOWN);
    if (answer.getElementById("review")) return replacePage(answer);
    mayHaveSaved = wasInDoubt;
    keepDraft();
    const verdict = wasInDoubt ? "It is still not known whether your earlier try was saved." : "Nothing was saved.";
    const needsSignIn = [401, 403].includes(response.status);
    const link = Object.assign(document.createElement("a"), { href: "/sign-in", textContent: "Sign in", target: isKept ? "" : "_blank" });
    warn(`${verdict} ${problem.dataset.cause} What you typed is kept.`, "bad", needsSignIn && link);
  }

  // Shows the review as the server has sent it back, with its reason for not saving the form.
  function replacePage(answer) {
    const step = form().dataset.step;
    document.getElementById("review").replaceWith(answer.getElementById("review"));
    mayHaveSaved = false;
    if (form()?.dataset.step === step) keepDraft();
    else drafts.remove(review);
    showChanges();
    (document.querySelector("[aria-invalid]") ?? document.getElementById("problem")).focus();
  }

  document.addEventListener("submit", async (event) => {
    const sent = event.target;
    if (sent !== form()) return;
    event.preventDefault();
    if (sent.ariaBusy || isLeaving) return;
    sent.ariaBusy = "true";
    say("Saving…", "");
    await submit().catch(() => warn(UNKNOWN, "warn"));
    sent.ariaBusy = null;
  });

  document.addEventListener("input", (event) => {
    if (!form() || event.target.form !== form() || isLeaving) return;
    keepDraft();
    showChanges();
  });

  // Keys. No plain key chooses, sends or leaves: what is typed outside a field goes into the text.

  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (!form() || event.isComposing || (target.form && target.form !== form())) return;
    const isChord = event.ctrlKey || event.metaKey;
    if (key === "Enter" && (isChord || target.matches("input"))) {
      event.preventDefault();
      if (isChord) form().requestSubmit();
    } else if (/^\S$/u.test(key) && !isChord && !event.altKey && !target.matches(TYPED_IN)) {
      const text = form().querySelector("#note, #text");
      text.focus();
      text.setSelectionRange(text.value.length, text.value.length);
    }
  });

  // Who has the review open

  let activeAt = Date.now();
  for (const type of ["keydown", "pointerdown", "pointermove", "wheel"]) addEventListener(type, () => (activeAt = Date.now()));
  const isOpen = () => form() && "canAct" in page();

  async function renew() {
    if (!isOpen() || Date.now() - activeAt > IDLE_MS) return;
    const { colleague } = await (await post(`/reviews/${review}/viewer`, {})).json();
    const notice = document.getElementById("colleague");
    notice.querySelector("bdi").textContent = colleague;
    notice.hidden = !colleague;
  }
  setInterval(() => renew().catch(() => {}), RENEW_MS);
  setTimeout(() => renew().catch(() => {}), 2000); // After a reload, the old page's notice of leaving arrives last.

  addEventListener("pagehide", () => {
    if (!isOpen() || isLeaving) return;
    navigator.sendBeacon(`/reviews/${review}/viewer`, new URLSearchParams({ left: "", csrf: form().elements.csrf.value }));
  });

  // Only where the form is beside the evidence. On a phone, the focus would scroll the page or open the keyboard.
  if (matchMedia("(min-width: 1001px)").matches) document.querySelector("[data-start]")?.focus({ preventScroll: true });
  if (!document.getElementById("problem")) restoreDraft();
})();
