from benchmarks.measures.voice import FRAMEWORKS, measure
from benchmarks.results import Section


async def test_each_framework_is_timed_alone_and_attached(sp):
    await measure(sp, section := Section("voice"), turns=1, repeats=1)
    assert sum(each.name.endswith("added") for each in section.figures) == 2 * len(FRAMEWORKS)
