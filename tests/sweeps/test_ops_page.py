from tests.sweeps.ops_page import PAGE, current_page


def test_the_page_lists_what_the_tables_hold():
    assert PAGE.read_text() == current_page(), "run: python -m tests.sweeps.ops_page"
