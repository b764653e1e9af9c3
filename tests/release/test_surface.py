from tests.release.surface import current, facts, listed


def test_nothing_that_is_listed_has_gone():
    assert not facts(listed()) - facts(current())


def test_nothing_is_public_unless_it_is_listed():
    assert not facts(current()) - facts(listed())
