"""Which files form pairs."""

from pathlib import Path

import pytest

from fusedserve.checker.bulk.pairing import pair
from fusedserve.checker.report import Misuse


@pytest.fixture
def paired(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(files, reference, *candidates):
        for path in map(Path, files.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("" if "helper" in path.name else "ModelNew", "utf-16")
        pairing = pair(Path(reference), [*map(Path, candidates)])
        pairs = [(str(c), " ".join(map(str, r))) for c, r in pairing.references.items()]
        return pairs, [*map(str, pairing.unpaired)]

    return run


def test_by_name_or_else_by_leading_number(paired):
    references = "r/1_a.py r/1_b.py r/2_c.py r/10_d.py r/gelu.py r/3_alone.py r/__init__.py"
    candidates = "c/1_b.py c/10.py c/002_x.py c/2_y.py c/gelu.py c/1_z.py c/4.py c/._2.py c/2.txt"
    assert paired(f"{references} {candidates}", "r", "c") == (
        [
            ("c/1_b.py", "r/1_b.py"),
            ("c/1_z.py", "r/1_a.py r/1_b.py"),
            ("c/002_x.py", "r/2_c.py"),
            ("c/2_y.py", "r/2_c.py"),
            ("c/10.py", "r/10_d.py"),
            ("c/gelu.py", "r/gelu.py"),
        ],
        ["c/4.py", "r/3_alone.py"],
    )


def test_each_subfolder_has_its_own_numbers(paired):
    pairs, unpaired = paired("r/one/0_a.py r/two/0_b.py r/c/two/0.py", "r", "r/c")
    assert (pairs, unpaired) == ([("r/c/two/0.py", "r/two/0_b.py")], ["r/one/0_a.py"])


@pytest.mark.parametrize("references", ["r", "r/level2"])
def test_kernelbench_names_a_generated_kernel_by_level_and_problem(paired, references):
    second, third = (f"c/level_{level}_problem_7_sample_0_kernel.py" for level in (2, 3))
    pairs, unpaired = paired(f"r/level1/7_a.py r/level2/7_b.py {second} {third}", references, "c")
    assert pairs == [(second, "r/level2/7_b.py")]
    assert third in unpaired


def test_one_reference_for_a_folder_that_holds_it_and_a_helper(paired):
    assert paired("r.py a.py helper.py", "r.py", ".") == ([("a.py", "r.py")], ["helper.py"])


def test_a_helper_in_both_folders_is_no_pair_but_an_empty_candidate_is(paired):
    pairs, unpaired = paired("r/1.py r/helper.py c/1_helper.py c/helper.py", "r", "c")
    assert (pairs, unpaired) == ([("c/1_helper.py", "r/1.py")], ["c/helper.py", "r/helper.py"])


def test_a_file_is_checked_once_and_a_missing_one_is_kept(paired, tmp_path):
    pairs, _ = paired("r.py a.py", "r.py", "a.py", "r.py", tmp_path / "a.py", "absent.py")
    assert pairs == [("a.py", "r.py"), ("absent.py", "r.py")]


@pytest.mark.parametrize(("reference", "words"), [("r", "Nothing to check"), ("no", "be read")])
def test_nothing_to_check_is_misuse(paired, reference, words):
    with pytest.raises(Misuse, match=words):
        paired("r/1.py c/2.py", reference, "c")
