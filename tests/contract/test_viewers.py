from tests.support.waiting import until


async def test_the_first_viewer_has_a_review_until_they_leave_or_their_time_is_up(backend, other):
    mine, theirs = backend.hot.viewers, other.hot.viewers
    assert [await mine.enter("review", "één", 60), await theirs.enter("review", "two", 60)] == ["één", "één"]
    await theirs.leave("review", "two")
    assert (await theirs.of(["free", "review"]), await theirs.of([])) == ([None, "één"], [])
    await mine.leave("review", "één")
    assert [await theirs.enter("review", "two", 60), await theirs.enter("review", "two", 1)] == ["two", "two"]

    async def is_free():
        return await mine.of(["review"]) == [None]

    await until(is_free)
