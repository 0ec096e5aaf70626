"""Promise 13: a turn does not copy the transcript, and yet a transcript that a handler keeps never changes."""

from tests.conversations.desk import answers, said


async def test_a_transcript_that_is_kept_stays_as_it_was(world, chat):
    kept = []

    @world.sp.conversation("support")
    async def support(turn):
        kept.append(iter(turn.transcript) if turn.number == 2 else turn.transcript)
        return "Yes."

    for message in "abc":
        await chat.say(message)
    assert [[entry["content"] for entry in each] for each in kept] == [
        ["a"],
        ["a", "Yes.", "b"],
        ["a", "Yes.", "b", "Yes.", "c"],
    ]


async def test_a_transcript_that_nobody_keeps_is_used_again_with_its_changes(world, chat):
    seen = []

    @world.sp.conversation("support")
    async def support(turn):
        seen.append((id(turn.transcript), said(turn.transcript)))
        others.append([type(turn.transcript)() for _ in range(8)])  # These would take a freed list's address.
        return "Your balance is 12."

    others = []
    await chat.say("a")
    await chat.say("b")
    await chat.interrupt("Your bal")
    await chat.say("c")
    assert len({address for address, _ in seen}) == 1
    assert [text for _, text in seen[-1][1]] == ["a", "Your balance is 12.", "b", "Your bal", "c"]


async def test_a_late_outcome_replaces_its_answer_in_a_transcript_that_is_used_again(world, chat, bank):
    refund = world.sp.tool(bank.refund)

    @world.sp.conversation("support")
    async def support(turn):
        if turn.message == "refund":
            await refund("A1", 5)
        return answers(turn.transcript)

    bank.answers.clear()
    first = chat.start("refund")
    await bank.reached.wait()
    await chat.interrupt()
    await first
    assert (await chat.say("well?")).value == ["in_doubt"]
    bank.answers.set()
    await world.settle()
    assert (await chat.say("and now?")).value[0] == "applied"
