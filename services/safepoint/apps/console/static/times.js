// Shows each time that the `moment` macro wrote in the reader's own zone, also in parts of a page that load later.
(() => {
  const short = { day: "numeric", month: "short", hour: "numeric", minute: "2-digit" };
  const full = { ...short, year: "numeric", timeZoneName: "short" };
  // The console is in English, and the reader's region decides the order of a date and the clock.
  const locale = navigator.languages.find((each) => /^en(-[A-Z]{2})?$/.test(each)) ?? "en-GB";
  const formats = {
    short: new Intl.DateTimeFormat(locale, short),
    full: new Intl.DateTimeFormat(locale, full),
    seconds: new Intl.DateTimeFormat(locale, { ...full, second: "2-digit" }),
  };

  function localise() {
    for (const time of document.querySelectorAll("time[data-local]:not([title])")) {
      const moment = new Date(time.dateTime);
      time.title = formats.seconds.format(moment);
      time.textContent = formats[time.dataset.local].format(moment);
    }
  }

  // The Overview cuts its period into days on the server, which so needs the reader's zone.
  const overview = document.querySelector('nav a[href="/overview"]');
  if (overview) overview.search = new URLSearchParams({ timezone: formats.short.resolvedOptions().timeZone });

  localise();
  new MutationObserver(localise).observe(document.body, { childList: true, subtree: true });
})();
