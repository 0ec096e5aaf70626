"""For `safepoint worker tests.chaos.hosted:sp`."""

import os

from safepoint import Safepoint
from safepoint.tools.demo.bank import Bank
from tests.chaos.cases import BANK_VARIABLE, HOSTED_AGENT, Case
from tests.chaos.chat_agent import add_conversations
from tests.chaos.told import FILE_VARIABLE, Teller

sp = Safepoint()
_bank = Bank(os.environ[BANK_VARIABLE])
_tell = Teller(os.environ[FILE_VARIABLE])
add_conversations(sp, _bank, _tell)


# Workers are killed so often that five in a row would fail a healthy run now and then.
@sp.agent(HOSTED_AGENT, attempts=50)
async def refund(run, _input):
    try:
        with Case(run, _bank, _tell).opening() as case:
            await case.refund()
    except Exception as error:
        _tell.error(run.id, error)
        raise
