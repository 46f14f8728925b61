"""What a table's cells mean, in training and next month."""

import warnings

import numpy as np
import pytest

from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.problem import prepare
from python_tests.train.test_tables import (
    COMMAND,
    LINKS,
    NODES,
    read,
    read_again,
    with_column,
    write,
)

DAY = 19372  # 15 January 2023


def write_columns(separator, *columns):
    """Sixty rows. The columns a, b and so on repeat the given cells."""
    rows = [["id", "churned", *"abc"[: len(columns)]]]
    rows += [[f"n{at}", "xy"[at // 30], *(c[at % len(c)] for c in columns)] for at in range(60)]
    write("\n".join(separator.join(f'"{cell}"' for cell in row) for row in rows), "a,b\nn0,n1")


def first_column(data, count):
    column = data.layout.columns[0]
    values = data.x[:count, 0].double().numpy() * column.spread + column.mean
    return pytest.approx(values, abs=1e-6 * column.spread)


@pytest.mark.parametrize(
    ("separator", "cells", "beside", "expected"),
    [
        (",", ["(12.50)", "12.50-", "CHF 1'012.50"], "1", [-12.5, -12.5, 1012.5]),
        (",", ["−3", "€(2)", "12.-"], "1", [-3, -2, 12]),
        (",", ["5%", "1e-2", "１２", "1 000", "1,23,456"], "1", [0.05, 0.01, 12, 1000, 123456]),
        (",", ["45.123", "46.250"], "1", [45.123, 46.25]),
        (",", ["950", "1,250"], "3.5", [950, 1250]),
        (";", ["950", "1.250", "1.250,5"], "1", [950, 1250, 1250.5]),
        (";", ["1,250", "2"], "3,5", [1.25, 2]),
        (";", ["45.123", "45.1234"], "3,5", [45.123, 45.1234]),
        (",", ["2023/1/16 12:00", "2023-01-15T06:00+06:00"], "1", [DAY + 1.5, DAY]),
        (",", ["15/01/2023", "01/02/23"], "1", [DAY, DAY + 17]),
        (",", ["1/15/2023 6:00 PM", "1/2/2023"], "1", [DAY + 0.75, DAY - 13]),
        (",", ["01/02/2023", "02/02/2023"], "01/31/2023", [DAY - 13, DAY + 18]),
        (",", ["20230115", "20230201"], "1", [DAY, DAY + 17]),
        (",", ["20230115", "20231301"], "1", [20230115, 20231301]),
        (",", ["15 Jan 2023", "January 16, 2023"], "1", [DAY, DAY + 1]),
        (",", ["17-Jan-23", "1.2.2023", "2023-01-15"], "1", [DAY + 2, DAY + 17, DAY]),
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:.*one currency")
def test_numbers_and_dates(separator, cells, beside, expected):
    write_columns(separator, cells, [beside])
    assert first_column(read(), len(cells)) == np.array(expected)


@pytest.mark.parametrize(
    ("separator", "cells", "beside", "flag", "expected"),
    [
        (";", ["950", "1.250", "12.400"], "1", "--decimal nodes=comma", [950, 1250, 12400]),
        ("\t", ["950", "1.250"], "1", "--decimal nodes=comma", [950, 1250]),
        (";", ["45.123", "46.001"], "3,5", "--decimal nodes=point", [45.123, 46.001]),
        (",", ["1,250", "2"], "1", "--decimal nodes=point", [1250, 2]),
        (",", ["01/02/2023", "02/02/2023"], "1", "--dates nodes=day-first", [DAY + 17, DAY + 18]),
    ],
)
def test_what_is_ambiguous_is_asked_once(refusal, separator, cells, beside, flag, expected):
    write_columns(separator, cells, [beside])
    assert flag in refusal(COMMAND)
    trained = read(*flag.split())
    for data in (trained, read_again(trained)):
        assert first_column(data, len(cells)) == np.array(expected)


def test_next_month_a_way_holds_only_in_a_file_that_is_written_alike():
    write_columns(";", ["950", "1.250,5"], ["3,5", "1"])
    trained = read()
    write_columns(";", ["950", "1.250"], ["3", "1"])
    assert first_column(read_again(trained), 2) == np.array([950, 1250])
    write_columns(";", ["950", "1.250"], ["3.5"])
    assert first_column(read_again(trained), 2) == np.array([950, 1.25])
    write_columns(",", ["950", "1.250"], ["3"])
    with pytest.raises(ValueError, match="add --decimal nodes="):
        read_again(trained)


@pytest.mark.parametrize("flag", [[], ["--categorical", "a"]])
def test_a_value_may_be_spelt_otherwise_next_month(flag):
    for before, after in (
        (["2023-01-15", "2023-02-01"], ["15/01/2023", "01/02/2023"]),
        (
            ["1", "2.5"],
            ["1.0", "2,50"],
        ),
    ):
        write_columns(",", before)
        trained = read(*flag)
        write_columns(";", after)
        assert read_again(trained).x.tolist() == trained.x.tolist()


def test_codes_stay_categories_and_a_unit_may_not_change():
    write_columns(",", ["A1", "B2"], ["1st", "2nd", "1st"], ["5 kg", "7 kg"])
    trained = read()
    assert [column.kind for column in trained.layout.columns] == ["category", "category", "number"]
    write_columns(",", ["A1"], ["1st"], ["5 lb"])
    with pytest.raises(ValueError, match="has the unit 'lb', and in training had 'kg'"):
        read_again(trained)


def test_an_id_is_found_by_its_text_and_else_by_its_meaning(refusal):
    nodes = NODES + "Ab,1,2,plus,\naB,1,2,plus,\nÉva,1,2,plus,\n"
    write(nodes, "a,b\naB,E\u0301VA\n")
    with pytest.warns(UserWarning, match="'aB' is another node than 'Ab'"):
        assert read().edge_index.tolist() == [[301], [302]]
        write(nodes, "a,b\n001,002\nab,Éva\n")
        assert "'ab' is not an id" in refusal(COMMAND)


@pytest.mark.parametrize(
    ("cells", "words", "classes"),
    [
        (["0", "1", "NA", "1.0", "1"], "", ["0", "1"]),
        (["10", "2", "-1"], "", ["-1", "2", "10"]),
        (["1", "-1", "+1", "1"], "", ["-1", "1"]),
        (["1000", "5", "1 000", "1.000", "1000"], "--decimal comma", ["5", "1000"]),
        (["10%", "x", "y", "z", "10 %"], "", ["10%", "x", "y", "z"]),
        (["0", "1", "-9", "-9.0"], "--missing=-9", ["0", "1"]),
        (["000", "001"], "", ["000", "001"]),
        (["yes", "Yes", "yes", "No", "\\N"], "", ["No", "yes"]),
        (["EU", "NA", "AS"], "--missing NA", ["AS", "EU"]),
        (["EU", "NA", "AS"], "--missing=", ["AS", "EU", "NA"]),
        ([at / 8 for at in range(300)], "", None),
        ([at * 1000 for at in range(300)], "", None),
    ],
)
def test_labels_decide_the_task(cells, words, classes):
    write(with_column("y", lambda at: cells[at % len(cells)]).replace(",,", ",NA,"))
    data = read("--label", "y", *words.split())
    assert getattr(data, "class_names", None) == classes
    assert prepare(data, Settings()).task.metric == ("accuracy" if classes else "mae")
    np.testing.assert_array_equal(read_again(data).y, data.y)


@pytest.mark.parametrize(
    ("name", "value", "is_id"),
    [
        ("facebook_id", lambda at: at * 7919 % 10007, True),
        ("AccountNumber", lambda at: at * 7919 % 10007, True),
        ("row", lambda at: at + 1, True),
        ("card", lambda at: 10**9 + at * 7919 % 10007, True),
        ("income", lambda at: 100_000 + at * 7919 % 10007, False),
        ("created_at", lambda at: 10**9 + at * 7919 % 10007, False),
        ("storeId", lambda at: at % 5, False),
    ],
)
def test_a_second_id_is_not_used(name, value, is_id):
    write(with_column(name, value))
    data = read()
    assert (f"not used: {name} (a second id" in str(data.notes)) == is_id
    assert len(data.layout.columns) == 4 - is_id
    assert read("--numeric", name).layout.columns[3].kind == "number"


LABELS = [line.rpartition(",")[2] for line in NODES.splitlines()[1:]]


@pytest.mark.parametrize(
    ("value", "doubt"),
    [
        (lambda at: LABELS[at].upper() or "NO", "gives the label away"),
        (lambda at: len(LABELS[at]), "gives the label away"),
        (lambda at: f"2023-01-{at % 28 + 1}" * (LABELS[at] == "yes"), "gives the label away"),
        (lambda at: str(at % 9) * bool(LABELS[at]), "is empty in every row to predict"),
    ],
)
def test_a_column_that_flatters_the_score_is_named(value, doubt):
    write(with_column("later", value))
    with pytest.warns(UserWarning, match=f"'later' {doubt}"):
        read()


def test_what_is_empty_at_prediction_is_named():
    write(with_column("size", lambda at: at % 9), LINKS)
    with warnings.catch_warnings(action="error"):
        trained = read()
    write(with_column("size", lambda at: ""), LINKS.partition("\n")[0])
    with pytest.warns(UserWarning) as found:
        read_again(trained)
    no_links, no_size = (str(each.message) for each in found)
    assert "has no links" in no_links and "'size' is empty in every row" in no_size


@pytest.mark.parametrize(
    ("cells", "advice"),
    [
        (["+", "o", "-"], "--missing - if it is no label, or --missing '' if"),
        (["a", "b", "#REF!"], "--missing '#REF!' if"),
        (["a", "b", "NA", "NULL"], "--missing NA NULL if it is no label, or --missing NULL if"),
    ],
)
def test_a_label_that_may_be_none_is_asked_about(refusal, cells, advice):
    write_columns(",", cells)
    assert advice in refusal(f"{COMMAND} --label a")


def test_a_mark_that_the_flag_makes_a_class_is_named():
    write_columns(",", ["x", "y", "NULL"], ["1", "2", "3", "unknown"])
    with pytest.warns(UserWarning, match="'NULL' is taken for a class"):
        read("--label", "a", "--missing", "unknown")
