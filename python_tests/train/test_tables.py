"""`--nodes` and `--links`."""

import gzip
import re
from pathlib import Path

import duckdb
import pytest
import torch

from nasc_kernels.train import cli, flags
from nasc_kernels.train.config.settings import Settings
from nasc_kernels.train.data.problem import prepare
from nasc_kernels.train.data.tables import reading
from nasc_kernels.train.data.tables.graph import (
    Roles,
    Tables,
    load_for_prediction,
    load_for_training,
)

EXAMPLE = Path(__file__).parents[2] / "examples/churn"
NODES, LINKS = ((EXAMPLE / name).read_text() for name in ("people.csv", "friends.csv"))
COMMAND = "--nodes n.csv --links l.csv --label churned"


def write(nodes=NODES, links=LINKS):
    for name, text in (("n.csv", nodes), ("l.csv", links)):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def read(*words, **settings):
    args = flags.parser().parse_args([*COMMAND.split(), *words])
    roles = Roles(args.label, args.split_column, args.ignore or (), args.categorical or ())
    return load_for_training(flags.tables_of(args), roles, Settings(**settings))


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


def test_every_cell_stays_with_its_node_in_a_table_that_is_read_by_several_threads():
    """DuckDB shares out a table in groups of 122,880 rows."""
    size = 250_000
    rows = (f"n{i},{i},{-(i % 7)},{'xy'[i % 2]},{i % 1000}.5" for i in range(size))
    links = (f"n{i},n{size - 1 - i},{1 + i % 2 * 2}" for i in range(size))
    write("\n".join(["id,a,b,kind,churned", *rows]), "\n".join(["from,to,weight", *links]))
    data, node = read(), torch.arange(size)
    for found, column, value in zip(
        data.x.T, data.layout.columns, (node, -(node % 7)), strict=False
    ):
        assert torch.equal((found.double() * column.spread + column.mean).round().long(), value)
    assert torch.equal(data.x[:, 3], (node % 2).float())
    assert torch.equal(data.y.flatten().float(), node % 1000 + 0.5)
    assert torch.equal(data.edge_index.long(), torch.stack([node, node.flip(0)]))
    assert torch.equal(data.edge_weight, 0.5 + node % 2)
    again = load_for_prediction(Tables(Path("n.csv"), Path("l.csv")), data.layout, Settings())
    assert torch.equal(again.x, data.x) and list(again.ids) == [f"n{i}" for i in range(size)]


@pytest.mark.filterwarnings("ignore:.*too rare")
def test_a_small_table_gives_these_values():
    rows = ["007,1,red,a,train", "7,3,Red,b,train", "x y,,blue,a,train", "8,9,blue,b,train"]
    rows += ["9,5,green,a,val", "10,2,,b,test", "11,n/a,red,,"]
    write("\n".join(["id,size,colour,churned,Split", *rows]), "a,b,Weight\n007,7,1\nx y,11,3\n8,9,")
    data, spread = read(), torch.tensor([1.0, 3, 9]).std(correction=0)
    size = (torch.tensor([1, 3, 13 / 3, 9, 5, 2, 13 / 3]) - 13 / 3) / spread
    others = [[0, 0, 1, 0, 0, 0, 1], [0, 0, 1, 1, 0, 0, 0], [1, 1, 0, 0, 0, 0, 1]]
    torch.testing.assert_close(data.x.T, torch.cat([size[None], torch.tensor(others)]))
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


def test_flags_settle_what_the_reader_cannot(clean, refusal):
    write(NODES.replace("plus", "plús").encode("latin-1"))
    assert re.search(r"n\.csv, line \d+: .*--encoding latin-1", refusal(COMMAND))
    assert_same(read("--encoding", "latin-1"), clean)
    write(NODES.replace(",", " "), LINKS.replace(",", " "))
    assert "--separator" in refusal(COMMAND)
    assert_same(read("--separator", "space"), clean)
    write(NODES.replace(",,", ",unknown,"))
    assert_same(read("--missing", "Unknown"), clean)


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
        (NODES + "Total: 300\n", LINKS, "n.csv: row 302 has fewer cells than the header"),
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
        (NODES, 'a,b,weight\n001,002,"1,250"\n', "'1,250' may have a decimal comma"),
        (NODES, "a,b\n" + "001,002\n" * 30_000 + "001,002,3\n", "l.csv, line 30002: it has more"),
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
    for limit, message in [
        ("COLUMNS", "has 5 columns"),
        ("BYTES", "the limit"),
        ("ROWS", "row 5 is"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(reading, f"MAX_{limit}", 4)
            assert message in refusal(COMMAND)


def test_it_says_what_it_understood_and_never_replaces_an_input(capsys, refusal):
    write(with_column("email", lambda at: f"{at}@example.org"))
    assert cli.main([*COMMAND.split(), "--epochs", "1"]) == 0
    out = capsys.readouterr().out
    for phrase in (
        *("300 nodes, 3,510 edges", "undirected", "id: person; label: churned", "plan (3)"),
        *("age (with gaps), monthly_fee", "email (too many different values)", "by weight"),
        *("2 classes (no, yes)", "161 train, 55 val, 54 test; 30 to predict"),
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
    assert int(data.val_mask.sum()) in (36, 37) and data.x.size(1) == 6
    write(with_column("fold", lambda at: "trian"))
    assert "'trian' is not a part of a split" in refusal(f"{COMMAND} --split-column fold")


@pytest.mark.parametrize(
    ("value", "classes"),
    [
        (lambda at: ["0", "1", "NA"][at % 3], ["0", "1"]),
        (lambda at: ["10", "2", "-1"][at % 3], ["-1", "2", "10"]),
        (lambda at: f"{at % 2:03}", ["000", "001"]),
        (lambda at: at / 8, None),
        (lambda at: at * 1000, None),
    ],
)
def test_labels_decide_the_task(value, classes):
    write(with_column("y", value))
    data = read("--label", "y")
    assert getattr(data, "class_names", None) == classes
    assert prepare(data, Settings()).task.metric == ("accuracy" if classes else "mae")


def test_doubtful_labels_get_a_warning():
    for text, doubt in (("Yes", "'Yes' and 'yes' are two classes"), ("NA", "add --missing NA")):
        write(NODES.replace("yes", text, 9))
        with pytest.warns(UserWarning, match=doubt):
            assert text in read().class_names


def test_a_mistyped_category_and_a_row_of_totals_get_a_warning():
    for row, doubt in (("x,1,2,plsu,", "'plsu' is too rare"), ("Total,9,9,,", "holds totals")):
        write(NODES + row)
        with pytest.warns(UserWarning, match=f"n.csv, row 302.*{doubt}"):
            read()


@pytest.mark.filterwarnings("ignore:.*too rare")
def test_many_categories_are_stored_sparse(clean):
    write(with_column("zip", lambda at: at // 4))
    data = read("--categorical", "zip", "--ignore", "age", "monthly_fee")
    assert data.x.is_sparse and torch.equal(data.x.to_dense()[:, :3], clean.x[:, 3:])
    assert data.x.to_dense()[:, 3:].sum(1).max() == 1


def test_without_feature_columns_it_learns_from_the_structure(train):
    write()
    assert train(f"{COMMAND} --ignore age monthly_fee plan --epochs 40")["test_mean"] > 90


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--backbone sage --batch-size 64",
        "--model gcn --batch-size 64 --fanout all,all",
        "--model sgformer-nasc --batch-size 200",
        "--model gcnii",
    ],
)
def test_weights_reach_the_model(train, options):
    write()
    command = f"{COMMAND} --hidden 16 --epochs 40 --dropout 0.1 {options}"
    weighted, plain = (train(command + more)["test_mean"] for more in ("", " --no-edge-weights"))
    assert weighted > plain + 8
