"""The delimiter and the header of a CSV file: no row is dropped or garbled in silence."""

import csv
import io

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rollyard.base.rows import read_rows
from rollyard.errors import InputError

QUESTIONS = ["What is 2+2?", "What is 3+3?", "What is 4+4?", "Solve |x| = 3", "Solve |y| = 4"]
VALUES = [*QUESTIONS, "x = 1; y = 2", "int x;", "cat|dog", "red;blue", "a\tb", "One, two", "Dear Sir,", 'Say "a"\nb']


@pytest.fixture
def read(tmp_path):
    def read(text, *columns):
        (tmp_path / "t.csv").write_text(text)
        return [row for _, row in read_rows(tmp_path / "t.csv", *columns)]

    return read


def as_excel_writes(*values):
    text = io.StringIO()
    csv.writer(text).writerows([value] for value in values)
    return text.getvalue()


@pytest.mark.parametrize("delimiter", "|;\t,")
def test_one_column_may_hold_a_delimiter_in_its_last_rows(read, caplog, delimiter):
    questions = [question.replace("|", delimiter) for question in QUESTIONS]
    assert read(as_excel_writes("question", *questions)) == [{"question": question} for question in questions]
    assert not caplog.records


@given(values=st.lists(st.sampled_from(VALUES), min_size=1, max_size=7), columns=st.sampled_from([(), ("question",)]))
@example(values=["One, two", "cat|dog", "cat|dog"], columns=())
def test_one_column_is_read_whole_or_else_refused_with_a_remedy_that_works(tmp_path_factory, values, columns):
    path = tmp_path_factory.getbasetemp() / "one-column.csv"
    path.write_text(as_excel_writes("question", *values))
    try:
        rows = list(read_rows(path, *columns))
    except InputError as error:
        if columns or "in double quotes" not in str(error):
            raise
        with path.open("w") as file:
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows([value] for value in ["question", *values])
        rows = list(read_rows(path))
    assert [row for _, row in rows] == [{"question": value} for value in values]


def test_a_column_of_prompts_keeps_a_delimiter_that_first_appears_far_down(read):
    prompts = ["One, two"] * 60 + ["int x;", "a|b\tc"]
    assert read("\n".join(["prompt", *prompts]), "prompt") == [{"prompt": prompt} for prompt in prompts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question\ncat|dog\nred|blue\n", r"the header may be 'question' or 'cat\|dog'"),
        ("question\nOne, two\nThree, four\n", "the header may be 'question' or 'One, two'"),
        ("Games\nby me\ntoday\nlow;high\n1;2\n", "the header may be 'Games' or 'low;high'"),
        (",question\n0,What\n1,Who\n", "name every column"),
        ("question\nWhat\nWho\nOne, two\n", "line 4: 2 values under 1 column names"),
        ("Details,,Values\nword,hint,level\nfish,swims,1\n", "line 2: a value's column has no name"),
        ("```csv\nquestion\nWhat\n```\n", "line 1: is a Markdown code fence"),
    ],
)
def test_a_file_that_can_be_read_in_two_ways_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "columns", "warning"),
    [
        ("Games,\nword,hint\nfish,swims\n", (), "1 row(s) above the header are skipped as titles, from 'Games,'"),
        ("Games\nby me\n\nword;hint\nfish;swims\n", (), "2 row(s) above the header"),
        ("name,note\nword,hint\nfish,swims\n", ("word",), "1 row(s) above the header"),
        ("word,hint\nfish,swims\nword,hint\n", (), "1 row(s) that repeat the header are skipped, from line 3"),
        ("word,hint,\nfish,swims,a note\n", ("word",), "a column that has no name are skipped, from line 2"),
    ],
)
def test_whatever_is_skipped_is_named(read, caplog, text, columns, warning):
    assert read(text, *columns) == [{"word": "fish", "hint": "swims"}]
    assert warning in caplog.text


@pytest.mark.parametrize("above", ["Games\n\n", "# Exported: Monday\n"])
def test_a_header_that_may_be_a_title_is_named(read, caplog, above):
    read(f"{above}word\nfish\n")
    assert f"{above.strip()!r} is taken for the header" in caplog.text


def test_excels_delimiter_line_is_not_the_header_of_one_column(read):
    assert read("sep=,\nword\nfish\n") == [{"word": "fish"}]


@pytest.mark.parametrize(
    "text", ["sep=;\nword;hint\nfish;swims\n", ",word,hint\n0,fish,swims\n", "word,hint\n\nfish,swims\n\n"]
)
def test_what_programs_add_to_a_table_needs_no_warning(read, caplog, text):
    assert read(text) == [{"word": "fish", "hint": "swims"}]
    assert not caplog.records


@pytest.mark.parametrize(("row", "is_warned_of"), [("Total,,6.5", True), (",,(kg)", True), ("total,a sum,2", False)])
def test_a_row_of_totals_or_units_is_kept_with_a_warning(read, caplog, row, is_warned_of):
    assert len(read(f"word,hint,level\nfish,swims,1.5\n{row}\n")) == 2
    assert ("line 3 is read as data" in caplog.text) == is_warned_of
