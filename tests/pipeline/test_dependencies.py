"""Check dvc.yaml against the modules that each stage imports and the parameters it reads."""

import ast
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from dvc.repo import Repo

from refinecap.model.storage import MODEL_FORMAT
from refinecap.params import Params
from stages import paths, prepare
from tests.pipeline.projects import CHECKOUT, STAGES, Project, contains_prefix, flatten_params

PARAM_KEYS = list(flatten_params(Params().model_dump()))
DOWNSTREAM_STAGES = list(STAGES)[1:]
# Every stage imports these to detect an outdated project. They affect no output.
UPGRADE_CHECK_FILES = ("refinecap/project/library.py", "refinecap/project/template_files.py")

# The stages that a change invalidates, by key or else by section. `data` affects stages only
# through the manifest.
INVALIDATED_STAGES = {
    "seed": {"xe", "scst"},
    "data": set(),
    "extract": {"extract"},
    "text": {"vocab"},
    "text.max_words": {"xe"},
    "model": {"xe"},
    "xe": {"xe"},
    "scst": {"scst"},
    "validation": {"xe", "scst"},
    "decode": {"decode"},
    "score": {"score"},
    "runtime": set(),
}


def collect_imports(module: str, visited_files: set[str]) -> set[str]:
    """Return the project files that `module` imports transitively, including inside functions."""
    file = module.replace(".", "/") + ".py"
    if (CHECKOUT / file).is_file() and file not in visited_files:
        visited_files.add(file)
        for node in ast.walk(ast.parse((CHECKOUT / file).read_bytes())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    collect_imports(alias.name, visited_files)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                for name in (node.module, *(f"{node.module}.{a.name}" for a in node.names)):
                    collect_imports(name, visited_files)
    return visited_files


def read_trace(installation_root: Path, stage: str) -> dict[str, list[str]]:
    return json.loads((installation_root / "traces" / f"{stage}.json").read_bytes())


@pytest.mark.parametrize("stage", DOWNSTREAM_STAGES)
def test_stage_deps_match_static_imports(stage):
    files = collect_imports(f"stages.{stage}", set())
    code_deps = [dep for dep in STAGES[stage]["deps"] if dep.startswith(("refinecap/", "stages/"))]
    assert [file for file in files if not contains_prefix(code_deps, file, "/")] == []
    assert [
        dep for dep in code_deps if not any(contains_prefix([dep], file, "/") for file in files)
    ] == []


@pytest.mark.parametrize("stage", DOWNSTREAM_STAGES)
def test_stage_deps_include_runtime_imports(installation_root, stage):
    files = [
        module.replace(".", "/") + ".py"
        for module in read_trace(installation_root, stage)["modules"]
    ]
    library_files = [
        file
        for file in files
        if file.startswith("refinecap/") and (CHECKOUT / file).is_file()
        if file not in UPGRADE_CHECK_FILES
    ]
    assert library_files
    assert [
        file for file in library_files if not contains_prefix(STAGES[stage]["deps"], file, "/")
    ] == []


def test_package_init_files_contain_only_docstrings():
    for file in [*CHECKOUT.glob("refinecap/*/__init__.py"), CHECKOUT / "stages/__init__.py"]:
        assert [type(node) for node in ast.parse(file.read_bytes()).body] == [ast.Expr], file


def test_data_files_are_dependencies():
    assert contains_prefix(
        STAGES["extract"]["deps"], "refinecap/regions/detector/demo_heads.safetensors", "/"
    )
    assert contains_prefix(STAGES["report"]["deps"], "refinecap/report/templates/report.html", "/")


def test_every_written_file_is_a_declared_output(completed_project):
    entries = [
        e for s in STAGES.values() for k in ("outs", "metrics", "plots") for e in s.get(k, ())
    ]
    outputs = [entry if isinstance(entry, str) else next(iter(entry)) for entry in entries]
    assert str(paths.REPORT) in completed_project.hash_outputs()
    assert [
        file for file in completed_project.hash_outputs() if not contains_prefix(outputs, file, "/")
    ] == []


@pytest.mark.parametrize(
    ("stage", "forbidden_modules"),
    [
        *(
            (
                stage,
                {"spacy", "dvc", "detectron2", "timm", "pycocoevalcap", "refinecap.metrics.java"},
            )
            for stage in ("xe", "scst", "decode")
        ),
        *((stage, {"torch"}) for stage in ("prepare", "score", "report")),
    ],
)
def test_stage_does_not_import_forbidden_modules(installation_root, stage, forbidden_modules):
    assert not forbidden_modules.intersection(read_trace(installation_root, stage)["modules"])


@pytest.mark.parametrize("stage", STAGES)
def test_stage_reads_only_declared_parameters(installation_root, stage):
    allowed = [*STAGES[stage].get("params", ()), "runtime"]
    if stage in ("extract", "report"):
        allowed += ["data.root", "data.images"]  # locates images whose digests are dependencies
    accessed_keys = read_trace(installation_root, stage)["params"]
    assert accessed_keys
    assert [key for key in accessed_keys if not contains_prefix(allowed, key, ".")] == []


def test_each_parameter_invalidates_exactly_its_dependent_stages(completed_project, tmp_path):
    project = completed_project.copy_workspace(tmp_path / "project")
    file = project.root / "params.yaml"
    original = file.read_bytes()
    with Repo(str(project.root), config={"core": {"site_cache_dir": str(tmp_path)}}) as repo:
        stages = [stage for stage in repo.index.stages if stage.name in DOWNSTREAM_STAGES]
        for key in PARAM_KEYS:
            file.write_bytes(original)
            project.set_params({key: "another value"})
            invalidated = {stage.name for stage in stages if any(p.status() for p in stage.params)}
            assert invalidated == INVALIDATED_STAGES.get(
                key, INVALIDATED_STAGES[key.partition(".")[0]]
            ), key
    assert not any(
        contains_prefix(s.get("params", []), "runtime.gpus", ".") for s in STAGES.values()
    )


class TestExternalFiles:
    """External files invalidate stages only through the digests that `prepare` writes."""

    @pytest.fixture
    def project(self, installation_root, completed_project, tmp_path, monkeypatch):
        shutil.copyfile(completed_project.root / "params.yaml", tmp_path / "params.yaml")
        shutil.copytree(installation_root / "scenes", tmp_path / "moved")
        monkeypatch.chdir(tmp_path)
        return Project(tmp_path, {})

    def find_invalidated_stages(self, project, apply_change):
        prepare.main([], standalone_mode=False)
        old_digests = project.hash_outputs()
        apply_change()
        prepare.main([], standalone_mode=False)
        changed = {
            file for file, digest in project.hash_outputs().items() if digest != old_digests[file]
        }
        return [name for name, stage in STAGES.items() if changed.intersection(stage["deps"])]

    def test_moving_dataset_invalidates_no_stage(self, project):
        assert (
            self.find_invalidated_stages(
                project, lambda: project.set_params({"data.root": "moved"})
            )
            == []
        )

    def test_caption_edit_invalidates_text_stages_but_not_extract(self, project):
        project.set_params({"data.root": "moved"})
        file = min(Path("moved").rglob("captions*.json"))
        content = json.loads(file.read_bytes())
        content["annotations"][0]["caption"] = "something else entirely"
        invalidated = self.find_invalidated_stages(
            project, lambda: file.write_text(json.dumps(content))
        )
        assert invalidated == ["vocab", "xe", "scst", "score", "report"]

    def test_image_edit_invalidates_extract(self, project):
        project.set_params({"data.root": "moved"})
        file = min(f for f in Path("moved").rglob("*") if f.suffix in (".png", ".jpg"))
        invalidated = self.find_invalidated_stages(
            project, lambda: file.write_bytes(file.read_bytes() + b"\0")
        )
        assert invalidated == ["extract", "report"]

    @pytest.mark.parametrize(
        ("key", "name", "source", "stage"),
        [
            ("extract.file", "features.tsv", "file", "extract"),
            ("extract.weights", "detector.pth", "detector", "extract"),
            ("extract.config", "detector.yaml", "detector", "extract"),
            ("score.instances", "instances.json", "grid", "score"),
        ],
    )
    def test_same_size_edit_invalidates_dependent_stage(self, project, key, name, source, stage):
        project.set_params({"extract.source": source, key: name})
        Path(name).write_text('{"a": 1}')
        assert self.find_invalidated_stages(project, lambda: Path(name).write_text('{"a": 2}')) == [
            stage
        ]

    def test_start_model_edit_invalidates_xe(self, project):
        def write_model(value):
            MODEL_FORMAT.write_arrays(Path("old.safetensors"), {"weight": np.array([value])}, {})

        project.set_params({"xe.start_from": "old.safetensors"})
        write_model(1)
        assert self.find_invalidated_stages(project, lambda: write_model(2)) == ["xe"]

    @pytest.mark.parametrize(
        ("name", "expected"),
        [("memory_slots", ["xe"]), ("distinct_words", ["scst"]), ("box_relation", [])],
    )
    def test_extension_edit_invalidates_only_stage_that_uses_it(self, project, name, expected):
        shutil.copytree(CHECKOUT / "extensions", "extensions")
        project.set_params({"model.encoder": "memory_slots", "scst.rewards": {"distinct_words": 1}})
        file = Path(f"extensions/{name}.py")
        invalidated = self.find_invalidated_stages(
            project, lambda: file.write_text(file.read_text() + "EDITED = True\n")
        )
        assert invalidated == expected
