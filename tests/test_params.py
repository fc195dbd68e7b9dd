import pytest
import yaml

from refinecap.errors import UserError
from refinecap.params import Params, load_params
from tests.pipeline.projects import CHECKOUT, flatten_params

PARAMS_FILES = [CHECKOUT / "params.yaml", *sorted(CHECKOUT.glob("presets/*.yaml"))]


@pytest.fixture
def params_loader(tmp_path):
    def load_text(text):
        (tmp_path / "params.yaml").write_text(text, encoding="utf-8")
        return load_params(tmp_path / "params.yaml")

    return load_text


@pytest.mark.parametrize("file", PARAMS_FILES, ids=lambda file: file.name)
def test_each_parameter_file_is_valid_and_complete(file):
    load_params(file)
    assert set(flatten_params(yaml.safe_load(file.read_bytes()))) == set(
        flatten_params(Params().model_dump())
    )


def test_dvc_number_formats_are_coerced(params_loader):
    params = params_loader("xe: {lr: 5e-05, epochs: 1000.0}\nscst: {lr: 1}")
    assert (params.xe.lr, params.xe.epochs, params.scst.lr) == (5e-5, 1000, 1.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {refin: false}", "model.refin: no such parameter. Did you mean model.refine"),
        ("decoder: {beam: 1}", "decoder: no such parameter. Did you mean decode"),
        ("model: {refine: flase}", "model.refine: should be a valid boolean"),
        ("model: {refine: null}", "model.refine: should be a valid boolean"),
        ("xe: {epochs: true}", "xe.epochs: should be a number"),
        ("xe: {epochs: 2.5}", "xe.epochs: should be a valid integer"),
        ("xe: {lr: .nan}", "xe.lr: should be a finite number"),
        ("model: {width: 30, heads: 4}", "a multiple of model.heads"),
        ("extract: {source: file}", "extract.file must name the feature file"),
        ("seed: [", "is not valid YAML"),
    ],
)
def test_validation_error_names_invalid_parameter(params_loader, text, message):
    with pytest.raises(UserError, match=message):
        params_loader(text)


def test_all_validation_errors_are_reported_together(params_loader):
    with pytest.raises(UserError, match=r"(?s)seed: .*decode\.beam: "):
        params_loader("seed: -1\ndecode: {beam: 0}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: " + "[" * 50_000, "levels of nesting"),
        (
            "a0: &a0 [x, x]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "aliases expanded",
        ),
        ("model: &cycle {encoder_options: {x: *cycle}}", "aliases expanded"),
        ("#" * 2**21, "exceeds"),
        ("validation: {min_steps: 1000000000}", r"validation\.min_steps: should be less"),
        ("model: {decoder_layers: 100000}", r"model\.decoder_layers: should be less"),
        ("model: {encoder: ../outside}", r"model\.encoder: .*pattern"),
        ("scst: {rewards: {CIDEr-D: 0}}", "weight other than 0"),
    ],
    ids=lambda value: value[:20],
)
def test_values_beyond_limits_are_rejected(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_params(tmp_path / "params.yaml")


def test_aliases_and_exponents_in_options_are_parsed(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text("model: {encoder_options: &shared {rate: 5e-05}, head_options: *shared}")
    assert load_params(path).model.head_options == {"rate": 5e-05}


def test_defaults_equal_photos_preset():
    preset = load_params(CHECKOUT / "presets" / "photos.yaml").model_dump()
    preset["data"]["root"] = None
    assert Params().model_dump() == preset
