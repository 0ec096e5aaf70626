"""The story's agent, as a worker process. Its lines and confidences are scripted; its use of safepoint is not."""

from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, Field

from safepoint.core.log.records import Evidence
from safepoint.sdk.client import Safepoint
from safepoint.sdk.run.run import Run
from safepoint.settings import load_settings
from safepoint.tools.demo.bank import Bank
from safepoint.tools.demo.processes import announce, wait_to_be_killed, work_on

_LEASE_WAIT_MARGIN_SECONDS = 60


class Assignment(BaseModel):
    run_id: str
    customer: str
    bank_url: str
    to_kill: bool


class Case(BaseModel):
    transcript: list[tuple[str, str]] = Field(default_factory=list)
    account: str | None = None
    card: str | None = None
    freeze_reference: str | None = None
    order_reference: str | None = None


class CardAgent:
    def __init__(self, bank: Bank, job: Assignment) -> None:
        self._bank = bank
        self._job = job

    async def replace_card(self, run: Run[Case]) -> None:
        """Every worker runs this from the top. A step that is already done is skipped."""
        for step, event in (
            (self.authenticate, "account_verified"),
            (self.confirm_lost_or_stolen, "intent_confirmed"),
            (self.check_transactions, "step_completed"),
            (self.freeze_card, "step_completed"),
            (self.order_replacement, "step_completed"),
            (self.notify, "step_completed"),
        ):
            announce("step_reached", name=step.__name__)
            await run.step(step, event=event)
            announce("step_passed", name=step.__name__)
        await run.finish({"order": run.state.order_reference}, summary="Froze a stolen card and ordered a new one")

    async def authenticate(self, run: Run[Case]) -> None:
        _ask(run, "Please read me the code that we have just sent you.", "It's 408 113.")
        await run.identify(self._job.customer)
        context = await run.context()
        await run.checkpoint("context_retrieved", staged=context.staged)
        announce("context", staged=context.staged)
        profile = context.profile or {}
        run.state.account, run.state.card = profile["account"], profile["card"]

    async def confirm_lost_or_stolen(self, run: Run[Case]) -> None:
        answer = _ask(run, f"Is the card ending {run.state.card} lost, or stolen?", "Stolen. My bag went on the train.")
        await _claim(run, "intent", "replace_stolen_card", 0.97, {"call transcript": answer})

    async def check_transactions(self, run: Run[Case]) -> None:
        await run.checkpoint("tool_called", tool="list_transactions")
        answer = _ask(run, "Did you spend $84.20 on fuel at 08:12?", "Hm. I did fill up, but was that today?")
        evidence = {
            "card transactions": "08:12, fuel station, $84.20, chip and PIN. Used there four times this year.",
            "call transcript": answer,
        }
        await _claim(run, "fuel_charge", "fraud", 0.58, evidence)

    async def freeze_card(self, run: Run[Case]) -> None:
        receipt = await run.effect(
            "freeze_card", self._call_bank, "freeze_card", {"card": run.state.card}, in_doubt=self._bank.look_up
        )
        run.state.freeze_reference = receipt["reference"]

    async def order_replacement(self, run: Run[Case]) -> None:
        receipt = await run.effect(
            "order_card", self._call_bank, "order_card", {"replaces": run.state.card}, in_doubt=self._bank.look_up
        )
        run.state.order_reference = receipt["reference"]

    async def notify(self, run: Run[Case]) -> None:
        _say(run, "Agent", f"That card is frozen, and a new one is on its way: order {run.state.order_reference}.")

    async def _call_bank(self, operation: str, arguments: dict[str, Any], *, idempotency_key: str) -> Any:
        receipt = await self._bank.call(operation, arguments, idempotency_key=idempotency_key)
        if self._job.to_kill and operation == "order_card":
            announce("kill_point")
            await wait_to_be_killed()
        return receipt


def _say(run: Run[Case], speaker: str, text: str) -> None:
    run.state.transcript.append((speaker, text))
    announce("said", speaker=speaker, text=text)


def _ask(run: Run[Case], question: str, answer: str) -> str:
    _say(run, "Agent", question)
    _say(run, "Customer", answer)
    return answer


async def _claim(run: Run[Case], field: str, value: str, confidence: float, sources: dict[str, str]) -> None:
    now = datetime.now(UTC)
    evidence = [Evidence(source=source, excerpt=excerpt, retrieved_at=now) for source, excerpt in sources.items()]
    verdict = await run.claim(field, value, confidence=confidence, evidence=evidence, wait=60)
    announce("claimed", field=field, value=value, confidence=confidence, status=verdict.status, reasons=verdict.reasons)


async def take_call(job: Assignment) -> None:
    wait = load_settings().lease_seconds + _LEASE_WAIT_MARGIN_SECONDS
    async with (
        Safepoint() as sp,
        Bank(job.bank_url) as bank,
        sp.run(job.run_id, state=Case, wait=wait) as run,
    ):
        announce("opened", resumed=run.resumed)
        await CardAgent(bank, job).replace_card(run)


if __name__ == "__main__":
    work_on(Assignment, take_call)
