import json
import subprocess
import sys

SCRIPT = """
import asyncio, logging
from safepoint.pipeline.runtime.logs import configure_logging, log

def fails(text):
    raise ValueError(text)

async def lost():
    fails("card 4111")

async def main():
    configure_logging("worker")
    asyncio.create_task(lost())
    asyncio.get_running_loop().call_soon(fails, "card 4111")
    await asyncio.sleep(0)
    try:
        fails("card 4111")
    except ValueError:
        logging.getLogger("a.library").exception("it failed")
    asyncio.get_running_loop().call_exception_handler({"message": "Unclosed AIOKafkaConnection"})
    log.info("ready")

asyncio.run(main())
"""


def test_logs_are_json_and_quote_no_exception_or_argument():
    logged = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120).stderr
    lines = [json.loads(line) for line in logged.splitlines()]
    assert "card 4111" not in logged
    assert {each["event"]: each.get("error", "").split(" at ")[0] for each in lines} == {
        "Task exception was never retrieved": "ValueError",
        "Exception in callback fails": "ValueError",
        "it failed": "ValueError",
        "ready": "",
    }
