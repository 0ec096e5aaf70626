// The filters of the list of runs. Without this file, their dates are in UTC.
"use strict";

{
  const finder = document.getElementById("finder");

  // Returns the reader's offset from UTC, such as "+01:00", at the start of a day or of the day after it.
  const offset = (day, daysLater) => {
    const [year, month, date] = day.split("-").map(Number);
    const midnight = [year, month - 1, date + daysLater];
    const minutes = Math.round((Date.UTC(...midnight) - new Date(...midnight)) / 60000);
    return (minutes < 0 ? "-" : "+") + new Date(Math.abs(minutes) * 60000).toISOString().slice(11, 16);
  };

  finder.addEventListener("formdata", ({ formData }) => {
    for (const [name, daysLater] of [["since", 0], ["until", 1]]) {
      const day = formData.get(name);
      if (day) formData.set(name, day + offset(day, daysLater));
    }
  });

  // A page that is gone back to must show the filters of its own list, and not those that were chosen to leave it.
  addEventListener("pageshow", (event) => event.persisted && finder.reset());

  const filters = finder.querySelector("details");
  if (matchMedia("(max-width: 720px)").matches && !("inUse" in filters.dataset)) filters.open = false;
}
