"""A hosted agent that comes back to a wait whose value it has stored is told so. Every other form resumes."""

import asyncio

import pytest


async def stores_each(run, _):
    run.state["photo"] = (await run.wait_for("photo")).value
    run.state["invoice"] = (await run.wait_for("invoice")).value


async def stores_one_signal_twice(run, _):
    run.state["first"] = (await run.wait_for("photo")).value
    await run.sleep(90)
    run.state["second"] = (await run.wait_for("photo")).value


async def store(run, signal):
    run.state[signal] = (await run.wait_for(signal)).value


async def stores_through_a_helper(run, _):
    await store(run, "photo")
    await store(run, "invoice")


async def stores_in_tasks(run, _):
    await asyncio.gather(store(run, "photo"), store(run, "invoice"))


async def in_steps(run, _):
    for signal in ("photo", "invoice"):
        await run.step(store, signal, name=signal)
    return list(run.state.values())


async def in_variables(run, _):
    photo = await run.wait_for("photo")
    invoice = await run.wait_for("invoice")
    return [photo.value, invoice.value]


async def guarded_by_the_state(run, _):
    if "photo" not in run.state:
        await store(run, "photo")
    if "invoice" not in run.state:
        await store(run, "invoice")
    return list(run.state.values())


async def in_a_loop(run, _):
    while len(run.state) < 2:
        await store(run, "invoice" if run.state else "photo")
    return list(run.state.values())


async def one_signal_in_a_loop_of_tasks(run, _):
    while len(run.state.setdefault("seen", [])) < 2:
        await asyncio.gather(store(run, "message"))
        run.state["seen"].append(run.state["message"])
    return run.state["seen"]


async def outcome_of(world, agent, signals=("photo", "invoice")):
    world.sp.agent("a")(agent)
    await world.sp.start("a", "case")
    for name, value in zip(signals, ("photo.jpg", "invoice.pdf"), strict=True):
        await world.advance(60)
        await world.sp.signal("case", name, value)
    await world.advance(60)
    return await world.sp.show("case")


@pytest.mark.parametrize("agent", [stores_each, stores_one_signal_twice, stores_through_a_helper, stores_in_tasks])
async def test_the_mistake_is_named(world, agent):
    shown = await outcome_of(world, agent)
    assert shown.last_error.startswith("WaitRepeated")
    assert "photo.jpg" in shown.state.values()


@pytest.mark.parametrize("agent", [in_steps, in_variables, guarded_by_the_state, in_a_loop])
async def test_the_sound_forms_resume(world, agent):
    shown = await outcome_of(world, agent)
    assert (shown.result, shown.last_error, shown.open_reviews) == (["photo.jpg", "invoice.pdf"], None, [])


async def test_a_wait_in_a_task_is_in_a_loop_if_its_agent_is(world):
    shown = await outcome_of(world, one_signal_in_a_loop_of_tasks, ["message"] * 2)
    assert (shown.result, shown.last_error) == (["photo.jpg", "invoice.pdf"], None)
