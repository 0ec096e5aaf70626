// Keeps what a person has typed and not yet saved, in their browser. It is customers' content, so it is encrypted with
// a key that only their own pages have, it expires, and signing out removes it.
"use strict";

const drafts = (() => {
  const PREFIX = "safepoint.draft.";
  const LIFE_MS = 12 * 60 * 60 * 1000;
  const DRAFTS_MAX = 50;
  const { person, draftKey } = document.body.dataset;
  const own = `${PREFIX}${person}.`;
  const toBytes = (text) => Uint8Array.from(atob(text), (each) => each.charCodeAt(0));
  const toText = (bytes) => btoa(Array.from(new Uint8Array(bytes), (each) => String.fromCharCode(each)).join(""));
  const key = () => crypto.subtle.importKey("raw", toBytes(draftKey), "AES-GCM", false, ["encrypt", "decrypt"]);
  const expiry = (name) => Number(localStorage.getItem(name)?.split(" ")[0]);
  const names = (prefix) => Object.keys(localStorage).filter((each) => each.startsWith(prefix));

  // One step at a time, so that a late write cannot bring back what was removed. A step that the browser refuses, as
  // when its storage is off or full, gives undefined.
  let last = Promise.resolve();
  let isSignedOut = false;
  const inTurn = (step) => (last = last.then(step).catch(() => undefined));

  const removeExpired = () => inTurn(() => {
    const newestFirst = names(PREFIX).sort((one, other) => expiry(other) - expiry(one));
    newestFirst.forEach((name, index) => (index < DRAFTS_MAX && expiry(name) > Date.now()) || localStorage.removeItem(name));
  });
  removeExpired();
  setInterval(removeExpired, 60 * 1000);

  const signOuts = new BroadcastChannel("safepoint.sign-out");
  signOuts.onmessage = ({ data }) => {
    if (data !== person) return;
    isSignedOut = true;
    location.replace("/sign-in");
  };
  document.querySelector("form.who")?.addEventListener("submit", () => {
    isSignedOut = true;
    signOuts.postMessage(person);
    names(own).forEach((name) => localStorage.removeItem(name));
  });

  return {
    keep: (review, draft) => inTurn(async () => {
      const iv = crypto.getRandomValues(new Uint8Array(12));
      const data = await crypto.subtle.encrypt({ name: "AES-GCM", iv }, await key(), new TextEncoder().encode(JSON.stringify(draft)));
      if (!isSignedOut) localStorage.setItem(own + review, `${Date.now() + LIFE_MS} ${toText(iv)} ${toText(data)}`);
      return true;
    }),
    read: (review) => inTurn(async () => {
      const [, iv, data] = localStorage.getItem(own + review).split(" ");
      const plain = await crypto.subtle.decrypt({ name: "AES-GCM", iv: toBytes(iv) }, await key(), toBytes(data));
      return JSON.parse(new TextDecoder().decode(plain));
    }),
    remove: (review) => inTurn(() => localStorage.removeItem(own + review)),
    reviews: () => inTurn(() => names(own).sort((one, other) => expiry(other) - expiry(one)).map((name) => name.slice(own.length))),
  };
})();
