// The card flow over the HTTP API. Kill it while the bank is slow, and run it again with the same case.
//
// Run: SAFEPOINT_TOKEN=... node examples/typescript/card.ts case-8812     (Node 22.18 or later)

import { appendFileSync, readFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { Run } from "./safepoint.ts";

type CardCase = { account?: string; order?: string };

const { SAFEPOINT_URL = "http://127.0.0.1:8080", SAFEPOINT_TOKEN = "", BANK_SECONDS = "10" } = process.env;
const [caseId = "case-8812"] = process.argv.slice(2);

// The bank's records are a file, as they must outlive this process. It does not deduplicate, so a repeat would show.
const ledger = join(tmpdir(), "safepoint-example-cards.txt");
const orders = () => readFileSync(ledger, { encoding: "utf8", flag: "a+" }).split("\n");

async function findOrder(idempotencyKey: string): Promise<string | undefined> {
  console.log("Asking the bank whether it has the order.");
  const index = orders().indexOf(idempotencyKey);
  return index < 0 ? undefined : `order-${index + 1}`;
}

async function placeOrder(account: string, idempotencyKey: string): Promise<string> {
  const number = orders().length;
  appendFileSync(ledger, `${idempotencyKey}\n`);
  console.log(`The bank takes the order for ${account}, and is slow to reply. Try: kill -9 ${process.pid}`);
  await sleep(Number(BANK_SECONDS) * 1000);
  return `order-${number}`;
}

const gateway = { url: SAFEPOINT_URL, token: SAFEPOINT_TOKEN };

await Run.hold(gateway, caseId, { customer: "c-42", wait: 30 }, async (run: Run<CardCase>) => {
  console.log(run.resumed ? "Resuming the case." : "Starting the case.");

  const verify = async () => {
    console.log("Asking the caller to verify.");
    run.state.account = "account-4471";
  };
  await run.step("verify_caller", verify, "account_verified");

  await run.call("source", { id: "call", text: "Someone took my wallet on the bus, with the card in it." });
  const evidence = [{ source: "call", excerpt: "Someone took my wallet" }];
  const { verdict } = await run.call("claim", { field: "card_stolen", value: true, confidence: 0.97, evidence, wait: 20 });
  console.log(`The claim that the card was stolen is ${verdict.status}.`);

  await run.step("order_card", async () => {
    run.state.order = await run.effect("order", placeOrder, [run.state.account!], { lookUp: findOrder });
  });

  await run.finish({ order: run.state.order }, "Replaced a stolen card.");
  console.log(`Result: ${run.state.order}`);
});
