from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retinue import TranscriptError
from retinue.stores import Item, names
from retinue.stores.opening import open_store
from retinue.stores.sqlite import in_memory

from support.stores import claim, output


@given(st.text(st.sampled_from("./\\%2Ee\0\n é\udcff\ud800"), min_size=1, max_size=12))
def test_an_id_becomes_one_plain_name_and_comes_back(id):
    name = names.escape(id)
    assert names.unescape(name) == id
    assert not name.startswith(".") and not {"/", "\0"} & set(name)


@pytest.mark.parametrize("id", ["", "x" * 201, "/" * 67])
def test_an_id_of_the_wrong_length_is_refused(id):
    store = in_memory()
    with pytest.raises(TranscriptError, match="1 to 200 bytes"):
        claim(store, id)
    assert claim(store, "x" * 200).held


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda store: store.post("a", Item("é" * 501, b"")), "a key is at most 1000 bytes"),
        (lambda store: store.post("a", Item("k", b""), owner=""), "an owner must be 1 to 200 bytes"),
        (lambda store: store.conversations(states=["asleep"]), "not 'asleep'"),
        (lambda store: store.conversations(after="nan_61"), "'nan_61' is not a cursor"),
        (lambda store: store.signal(("a", bytes(4097))), "at most 4096 bytes"),
    ],
)
def test_bad_input_is_refused_by_name_and_stores_nothing(call, named):
    store = in_memory()
    with pytest.raises(TranscriptError, match=named):
        call(store)
    assert store.conversations() == []


def test_a_store_is_opened_from_its_name_and_loads_no_driver_for_a_folder(tmp_path):
    assert open_store("~/state").folder == Path.home().resolve() / "state"
    for text in ("", "mysql://me:s3cret@127.0.0.1/db"):
        with pytest.raises(TranscriptError, match="a folder or a postgresql") as refusal:
            open_store(text)
        assert "s3cret" not in str(refusal.value)
    code = """
        from retinue.stores.opening import open_store
        print("psycopg" in sys.modules)
        sys.modules["psycopg"] = None
        try:
            open_store("postgres://127.0.0.1/db")
        except Exception as error:
            print(error)
    """
    assert output(code).startswith("False\nPostgresStore needs psycopg and psycopg-pool")
