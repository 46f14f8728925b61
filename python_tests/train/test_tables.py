"""`--nodes` and `--links`: which files are read, and what is said of the others."""

import gzip
import re
import sys
import warnings
from pathlib import Path

import duckdb
import openpyxl
import pytest
import torch

from nasc_kernels.train import cli, flags
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.tables import sources, table
from nasc_kernels.train.data.tables.graph import load_for_prediction, load_for_training

EXAMPLE = Path(__file__).parents[2] / "examples/churn"
NODES, LINKS = ((EXAMPLE / name).read_text() for name in ("people.csv", "friends.csv"))
COMMAND = "--nodes n.csv --links l.csv --label churned"


def write(nodes=NODES, links=LINKS):
    for name, text in (("n.csv", nodes), ("l.csv", links)):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def read(*words, **settings):
    args = flags.parser().parse_args([*COMMAND.split(), *words])
    settings = Settings(**{"edges": "undirected"} | settings)
    return load_for_training(flags.tables_of(args), flags.roles_of(args), settings)


def read_again(trained, *words):
    """The files as they are now, as `nasc-predict` reads them."""
    tables = flags.tables_of(flags.parser().parse_args([*COMMAND.split(), *words]))
    layout = type(trained.layout).from_dict(trained.layout.as_dict())
    classes = getattr(trained, "class_names", None)
    return load_for_prediction(tables, layout, Settings(edges="undirected"), classes)


def assert_same(found, expected):
    for key in ("x", "edge_index", "edge_weight", "y", "train_mask", "val_mask", "test_mask"):
        torch.testing.assert_close(found[key], expected[key], equal_nan=True)


def with_column(name, value, text=NODES):
    header, *rows = text.splitlines()
    return "\n".join([f"{header},{name}", *(f"{r},{value(at)}" for at, r in enumerate(rows))])


@pytest.fixture
def clean():
    write()
    return read()


def test_every_cell_stays_with_its_node_in_a_table_whose_texts_are_packed(monkeypatch):
    monkeypatch.setattr(table, "_LOOSE_TEXTS", 2000)
    size = 2500
    rows = (f"n{i},{i},{-(i % 7)},{'xy'[i % 2]},{i % 1000}.5" for i in range(size))
    links = (f"n{i},n{size - 1 - i},{1 + i % 2 * 2}" for i in range(size))
    write("\n".join(["id,a,b,kind,churned", *rows]), "\n".join(["from,to,weight", *links]))
    data, node = read("--numeric", "a"), torch.arange(size)
    for found, column, value in zip(
        data.x.T, data.layout.columns, (node, -(node % 7)), strict=False
    ):
        assert torch.equal((found.double() * column.spread + column.mean).round().long(), value)
    assert torch.equal(data.x[:, 3], (node % 2).float())
    assert torch.equal(data.y.flatten().float(), node % 1000 + 0.5)
    assert torch.equal(data.edge_index.long(), torch.stack([node, node.flip(0)]))
    assert torch.equal(data.edge_weight, 0.5 + node % 2)
    again = read_again(data)
    assert torch.equal(again.x, data.x) and list(again.ids) == [f"n{i}" for i in range(size)]


@pytest.mark.filterwarnings("ignore:.*too rare")
def test_a_small_table_gives_these_values():
    rows = ["007,1,red,a,train", "7,3,Red,b,train", "x y,,blue,a,train", "8,9,blue,b,train"]
    rows += ["9,5,green,a,val", "10,2,,b,test", "11,n/a,red,,"]
    write("\n".join(["id,size,colour,churned,Split", *rows]), "a,b,Weight\n007,7,1\nx y,11,3\n8,9,")
    data, spread = read(), torch.tensor([1.0, 3, 9]).std(correction=0)
    size = (torch.tensor([1, 3, 13 / 3, 9, 5, 2, 13 / 3]) - 13 / 3) / spread
    others = [[0, 0, 1, 0, 0, 0, 1], [0, 0, 1, 1, 0, 0, 0], [1, 1, 0, 0, 0, 0, 1]]
    torch.testing.assert_close(data.x.T[:4], torch.cat([size[None], torch.tensor(others)]))
    assert data.edge_index.tolist() == [[0, 2, 3], [1, 6, 4]]
    assert data.edge_weight.tolist() == [0.5, 1.5, 1]
    assert (data.y.tolist(), data.class_names) == ([0, 1, 0, 1, 0, 1, -1], ["a", "b"])
    assert (data.train_mask + 2 * data.val_mask + 3 * data.test_mask).tolist() == [1] * 4 + [
        2,
        3,
        0,
    ]


FORMS = {
    "semicolons and decimal commas": lambda t: t.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda t: re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', t),
    "tabs": lambda t: t.replace(",", "\t"),
    "a BOM and CRLF": lambda t: "\ufeff" + t.replace("\n", "\r\n"),
    "blank rows": lambda t: "\n" + t.replace("\n", "\n\n  \n", 3) + ",,\n",
    "spaces": lambda t: t.replace(",", " ,\u00a0").replace("\n", " \n"),
    "a title": lambda t: "Export of May\n\n" + t,
    "a padded title": lambda t: "Export of May,,\n,,\n" + t,
    "a separator line": lambda t: "sep=;\n" + t.replace(",", ";"),
    "trailing separators": lambda t: t.replace("\n", ",\n"),
    "quotes": lambda t: re.sub(r"[^,\n]+", r'"\g<0>"', t),
    "capitals": lambda t: t.partition("\n")[0].upper() + "\n" + t.partition("\n")[2],
    "n/a": lambda t: t.replace(",,", ",N/A,").replace(",\n", ",n/a\n"),
    "currency": lambda t: re.sub(r"\d+\.\d+", r"$\g<0>", t),
    "a currency's code": lambda t: re.sub(r"\d+\.\d+", r"CHF \g<0>", t),
    "a unit": lambda t: re.sub(r"\d+\.\d+", r"\g<0> km/h", t),
    "an LF header above CRLF rows": lambda t: t.replace("\n", "\r\n").replace("\r", "", 1),
    "CR": lambda t: t.replace("\n", "\r"),
    "a title of two cells": lambda t: "Exported,2023-05-01\n" + t,
    "group names above the header": lambda t: "who,what,what else\n" + t,
    "spaces after quotes": lambda t: re.sub(r"[^,\n]+", r' "\g<0>" ', t),
    "spaces for separators": lambda t: t.replace(",", " "),
    "aligned columns": lambda t: t.replace(",", "   ") if "friend" in t else t,
    "tabs, and commas in cells": lambda t: t.replace(",", "\t").replace("plus", "plus, 1, 2"),
    "names as words": lambda t: t.replace("monthly_fee", "Monthly Fee").replace("n,", "n ,", 1),
    "other spellings": lambda t: t.replace("yes", "Yes.", 9).replace("plus", "ＰＬＵＳ\0", 9),
    "a database's NULL": lambda t: t.replace(",,", ",\\N,").replace(",\n", ",\\N\n"),
    "whole numbers with a point": lambda t: re.sub(r",([1-9]\d*)([,\n])", r",\1.0\2", t),
    "a cell past the csv module's own limit": lambda t: with_column(
        "note", lambda at: "x" * 2**18 * (at == 5), t
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_result(clean, form):
    write(FORMS[form](NODES), FORMS[form](LINKS))
    assert_same(read(), clean)


def test_compressed_files_and_parquet(clean):
    Path("n.CSV.GZ").write_bytes(gzip.compress(NODES.encode()))
    duckdb.read_csv("l.csv").write_csv("l.tsv.zst", sep="\t", compression="zstd")
    assert_same(read("--nodes", "n.CSV.GZ", "--links", "l.tsv.zst"), clean)
    for name in "nl":
        duckdb.sql(f"FROM read_csv('{name}.csv', types={{'person': 'VARCHAR'}})").write_parquet(
            f"{name}.parquet"
        )
    assert_same(read("--nodes", "n.parquet", "--links", "l.parquet"), clean)


def test_a_missing_library_is_named(refusal, monkeypatch):
    write()
    for name, library in (("n.parquet", "duckdb"), ("n.xlsx", "openpyxl")):
        Path(name).write_text(NODES)
        monkeypatch.setitem(sys.modules, library, None)
        assert f"pip install {library}" in refusal(f"{COMMAND} --nodes {name}")


def save_book(name, **sheets):
    def typed(cell):
        return float(cell) if re.fullmatch(r"[1-9][\d.]*", cell) else cell or None

    book = openpyxl.Workbook()
    for title, text in sheets.items():
        sheet = book.create_sheet(title)
        for line in text.splitlines():
            sheet.append(list(map(typed, line.split(","))))
    book.save(name)


def test_excel_books(refusal):
    nodes = with_column("lat", lambda at: f"{45 + at % 7}.125")
    write(nodes, links := "\n".join(LINKS.splitlines()[:200]))
    clean, words = read(), "--nodes b.xlsx --links b.xlsx --decimal comma"
    save_book("b.xlsx", Notes="Read me", People="Our customers\n\n" + nodes, Links=links)
    assert "'People', 'Links': name one with --sheet nodes=" in refusal(f"{COMMAND} {words}")
    assert_same(trained := read(*words.split(), "--sheet", "nodes=People"), clean)
    assert torch.equal(read_again(trained, *words.split()).x, clean.x)
    Path("b.xlsx").write_text(NODES)
    assert "save it again" in refusal(f"{COMMAND} {words}")


@pytest.mark.parametrize("role", ["nodes", "links"])
@pytest.mark.parametrize("codec", ["cp1252", "utf-16", "utf-16-le", "gb18030"])
def test_the_flag_for_an_encoding_is_named_and_is_for_one_file(clean, refusal, role, codec):
    texts = {"nodes": NODES.replace("plus", "plús €"), "links": LINKS.replace("friend", "frère")}
    write(**texts | {role: texts[role].encode(codec)})
    assert f"--encoding {role}=" in refusal(COMMAND)
    assert_same(trained := read("--encoding", f"{role}={codec}"), clean)
    assert trained.layout.columns[2].categories[2] == "plús €"
    assert torch.equal(read_again(trained).x, clean.x)


def test_flags_settle_what_the_reader_cannot(clean, refusal):
    write(links=LINKS.replace(",", ":"))
    assert "--separator links=X" in refusal(COMMAND)
    assert_same(trained := read("--separator", "links=:"), clean)
    assert torch.equal(read_again(trained).x, clean.x)
    write(NODES.replace(",,", ",unknown,", 3).replace(",,", ",-9.0,"))
    assert_same(trained := read("--missing", "Unknown", "-9"), clean)
    assert torch.equal(read_again(trained).x, clean.x)
    assert "codec" in refusal(f"{COMMAND} --encoding rot13")


def numbered(header, row):
    """Files whose ids are numbers, so that any column of the links could pass for an end."""
    nodes = ["id,churned", *(f"{at},{'ab'[at % 2]}" for at in range(60))]
    write("\n".join(nodes), "\n".join([header, *(row(at, *ends) for at, ends in enumerate(PAIRS))]))


PAIRS = [[at * 7 % 60, at * 11 % 59] for at in range(1, 50)]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,source,target", "{0},{1},{2}"),
        ("Target,kind,Source", "{2},x,{1}"),
        (":START_ID(Person),role,:END_ID(Person)", "{1},x,{2}"),
        ("edge_id,a,b", "{0},{1},{2}"),
        ("id,a,b", "e{0},{1},{2}"),
        ("n,to_id,from_id", "{0},{2},{1}"),
        (",0,1", "{0},{1},{2}"),
        ("# A comment\n# FromNodeId\tToNodeId", "{1}\t{2}"),
        ("Exported,May", "{1},{2},x"),
        ("a,b", "{1}.0,{2}.0"),
    ],
)
def test_the_names_of_the_links_columns_decide(header, row):
    numbered(header, row.format)
    with warnings.catch_warnings(action="error"):
        assert (trained := read()).edge_index.T.tolist() == PAIRS
        assert read_again(trained).edge_index.T.tolist() == PAIRS


def test_what_the_links_leave_open_is_asked(refusal):
    numbered("n,a,b", "{0},{1},{2}".format)
    assert "or --source 'a' --target 'b'" in refusal(COMMAND)
    assert read("--source", "a", "--target", "b").edge_index.T.tolist() == PAIRS
    numbered("0,1", "{1},{2}".format)
    with pytest.warns(UserWarning, match="taken for a link.*--source 0 --target 1"):
        assert read().edge_index.T.tolist() == [[0, 1], *PAIRS]
    assert (trained := read("--source", "0", "--target", "1")).edge_index.T.tolist() == PAIRS
    assert read_again(trained).edge_index.T.tolist() == PAIRS


def test_the_order_of_the_columns_does_not_matter(clean):
    write(*("\n".join(",".join(r.split(",")[::-1]) for r in t.split()) for t in (NODES, LINKS)))
    data = read()
    assert data.layout.id == "person" and torch.equal(data.edge_index.flip(0), clean.edge_index)
    assert torch.equal(data.x[:, :3], clean.x[:, 3:6]) and torch.equal(data.y, clean.y)


def test_links_to_unknown_nodes_are_dropped_or_give_nodes(clean, refusal):
    write(links=LINKS + "001,new,1\nNEW,other,1\n")
    assert "--unknown-links drop" in refusal(COMMAND)
    assert_same(trained := read("--unknown-links", "drop"), clean)
    assert torch.equal(read_again(trained).x, clean.x) and "2 dropped" in str(trained.notes)
    trained = read("--unknown-links", "add")
    assert list(read_again(trained).ids[300:]) == ["NEW", "other"]
    assert trained.edge_index[:, -2:].tolist() == [[0, 300], [300, 301]]
    assert trained.y[300:].tolist() == [-1, -1]


def test_links_without_a_header_lose_no_row(clean):
    write(links=LINKS.partition("\n")[2])
    assert_same(read("--link-weight", "column3"), clean)


def test_names_and_paths_are_never_sql_or_patterns(clean):
    odd = "a'; DROP TABLE ids; --\" $1 {x}.y"
    quoted = '"' + odd.replace('"', '""') + '"'
    folder = Path("plan=1", "it's [a]*")
    folder.mkdir(parents=True)
    (folder / "n?.csv").write_text(NODES.replace("churned", quoted).replace("age", "select"))
    (folder / "n2.csv").write_text(NODES)
    assert_same(read("--nodes", str(folder / "n?.csv"), "--label", odd.upper()), clean)


def test_other_columns_can_be_named(clean):
    def moved(text):
        return "\n".join(",".join([*r.split(",")[1:], r.split(",")[0]]) for r in text.splitlines())

    write(moved(with_column("leak", lambda at: at % 2)), moved(LINKS).replace("weight", "calls"))
    words = "--id PERSON --source person --target Friend --link-weight Calls --ignore LEAK"
    assert_same(read(*words.split()), clean)
    assert "edge_weight" not in read(*words.split()[:6])


def test_a_row_counter_is_not_taken_for_the_ids(clean, refusal):
    def counted(text):
        return "\n".join(f"{at or ''},{row}" for at, row in enumerate(text.splitlines()))

    write(counted(NODES), counted(LINKS))
    assert_same(read(), clean)
    write(counted(NODES), counted(LINKS).replace("person", "who"))
    assert "has no name" in refusal(COMMAND)
    assert_same(read("--id", "person"), clean)


@pytest.mark.parametrize(
    ("nodes", "links", "message"),
    [
        (
            NODES + "007,1,2,plus,no\n",
            LINKS,
            "row 302, column 'person': '007' is also the id in row 8",
        ),
        (NODES + ",1,2,plus,no\n", LINKS, "row 302, column 'person': an empty cell is no id"),
        (NODES + "x,old,2,plus,no\n", LINKS, "n.csv, row 302, column 'age': 'old' is not a number"),
        (NODES + "x,inf,2,plus,no\n", LINKS, "'inf' is not a number"),
        (NODES + "Total: 300\n", LINKS, "n.csv, row 302 has fewer cells than the header"),
        (NODES + "x,1,2,5,plus,no\n", LINKS, "row 302 has more cells than the header"),
        (NODES.replace("plan", "AGE"), LINKS, "two columns named 'AGE'"),
        (NODES.replace("churned", "left"), LINKS, "no column 'churned' for --label"),
        (NODES.replace("yes", "no"), LINKS, "has 1 different labels"),
        (NODES.partition("\n")[0], LINKS, "n.csv has no rows"),
        ("", LINKS, "n.csv is empty"),
        (NODES, "a,b\n001,002\n001,7\n", "l.csv, row 3, column 'b': '7' is not an id in n.csv"),
        (NODES, "a,b\n,002\n", "row 2, column 'a': an empty cell is not an id"),
        (NODES, "a\n001\n", "l.csv has one column"),
        (NODES, "a,b,weight\n001,002,-1\n", "'-1' is negative"),
        (NODES, "a,b,weight\n001,002,high\n", "'high' is not a number"),
        (NODES, 'a,b,weight\n001,002,"1,250"\n', "'1,250' may have a decimal mark"),
        (NODES, "a,b\n" + "001,002\n" * 3000 + "001,002,3\n", "l.csv, row 3002 has more cells"),
        (NODES.partition("\n")[2], LINKS, "add a header above it"),
        (NODES.replace("plus", '"plus', 1), LINKS, "n.csv, row 2: a quote is not closed"),
        (NODES.replace("yes", "NA", 9), LINKS, "'NA' may be a class or no label: add --missing NA"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_fault_gets_one_line_with_the_file_the_place_and_the_cause(
    refusal, nodes, links, message
):
    write(nodes, links)
    assert message in refusal(COMMAND)


def test_limits_are_refused(refusal, monkeypatch):
    write()
    for module, limit, message in [
        (table, "COLUMNS", "has 5 columns"),
        (sources, "BYTES", "the limit"),
        (table, "ROWS", "the limit of 4 rows"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(module, f"MAX_{limit}", 4)
            assert message in refusal(COMMAND)


def test_it_says_what_it_understood_and_never_replaces_an_input(capsys, refusal):
    write(with_column("email", lambda at: f"{at}@example.org"))
    assert cli.main([*COMMAND.split(), "--epochs", "1"]) == 0
    out = capsys.readouterr().out
    for phrase in (
        *("300 nodes, 3,510 edges", "undirected", "id: person; label: churned", "plan (3)"),
        *("age (with gaps), monthly_fee", "email (a second id, or free text)", "by weight"),
        *("2 classes (no, yes)", "162 train, 54 val, 54 test; 30 to predict"),
    ):
        assert phrase in out
    assert "--links and --json are the same file" in refusal(f"{COMMAND} --json l.csv")
    assert "--nodes needs --label" in refusal("--nodes n.csv --links l.csv")
    assert "--label is for tables" in refusal("--label y")


def test_the_split_is_seeded_and_stratified(clean):
    assert not torch.equal(read(seed=1).test_mask, clean.test_mask)
    for label in (0, 1):
        share = clean.test_mask[clean.y == label].float().mean()
        assert abs(share - 0.2) < 0.01


def test_a_split_column_without_validation_rows(refusal):
    write(with_column("fold", lambda at: ["Train", "train", "TEST"][at % 3]))
    data = read("--split-column", "Fold")
    assert (data.test_mask.nonzero() % 3 == 2).all() and (data.val_mask.nonzero() % 3 < 2).all()
    assert int(data.val_mask.sum()) in (36, 37) and len(data.layout.columns) == 3
    write(with_column("fold", lambda at: "trian"))
    assert "'trian' is not a part of a split" in refusal(f"{COMMAND} --split-column fold")


def test_a_split_column_counts_however_few_rows_fill_it():
    write(with_column("Split", lambda at: ["train", "val", "test"][at % 3] * (at < 24)))
    data = read()
    assert not data.train_mask[24:].any() and (data.test_mask.nonzero() % 3 == 2).all()


def test_a_mistyped_category_and_a_row_of_totals_get_a_warning():
    for row, doubt in (("x,1,2,plsu,", "'plsu' is too rare"), ("Total,9,9,,", "holds totals")):
        write(NODES + row)
        with pytest.warns(UserWarning, match=f"n.csv, row 302.*{doubt}"):
            read()


@pytest.mark.filterwarnings("ignore:.*too rare")
def test_many_categories_are_stored_sparse(clean):
    write(with_column("zip", lambda at: at // 4))
    data = read("--categorical", "zip", "--ignore", "age", "monthly_fee")
    assert data.x.is_sparse and torch.equal(data.x.to_dense()[:, :3], clean.x[:, 3:6])
    assert data.x.to_dense()[:, 3:-4].sum(1).max() == 1


def test_an_end_without_a_value_becomes_no_node(refusal):
    write(links=LINKS + "001,NULL,1\n002,NULL,1\n")
    assert "means no value" in refusal(f"{COMMAND} --unknown-links add")


def test_a_first_column_of_few_numbers_is_not_taken_for_an_end(refusal):
    nodes = "id,churned\n" + "".join(f"{at},{at % 2}\n" for at in range(60))
    rows = (f"{1 + at % 4},{at},{59 - at}\n" for at in range(60))
    write(nodes, "quarter,payer,payee\n" + "".join(rows))
    assert "--source 'payer' --target 'payee'" in refusal(COMMAND)


def test_a_remembered_encoding_that_no_longer_holds_is_named():
    write()
    trained = read("--encoding", "cp1252")
    write("\ufeff" + NODES)
    with pytest.raises(ValueError, match="try --encoding nodes=utf-8"):
        read_again(trained)
