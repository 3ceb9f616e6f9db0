"""The ordered, bounded map that passes over a dataset share."""

import itertools

import pytest

from feedline.core.threads import ordered_map


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_results_come_in_order_and_few_items_are_taken_ahead(workers):
    items = itertools.count()
    with ordered_map(lambda item: -item, items, workers) as results:
        assert [*itertools.islice(results, 11)] == [-item for item in range(11)]
    assert next(items) <= 11 + 2 * workers


@pytest.mark.parametrize("workers", [0, 3])
def test_an_error_comes_in_its_turn(workers):
    with ordered_map(lambda item: 6 // item, [3, 2, 0, 1], workers) as results:
        assert [next(results), next(results)] == [2, 3]
        with pytest.raises(ZeroDivisionError):
            next(results)
