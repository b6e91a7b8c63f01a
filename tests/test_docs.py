from scripts.settings_reference import MARK, PAGE, table


def test_the_settings_reference_is_current():
    assert PAGE.read_text(encoding="utf-8").partition(MARK)[2] == table(), "run scripts/settings_reference.py"
