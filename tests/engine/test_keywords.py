import dataclasses
import pickle

import pytest

from ferrule import ContextError, InputError, runtime
from ferrule.engine import keywords, options
from ferrule.engine.speech.model import SpeechOptions
from tests.models.tiny import write_llama


def names(kind):
    return {field.name for field in dataclasses.fields(kind)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("keywords") / "m.gguf")


def test_type_checkers_see_every_option():
    for kind in ("Compile", "Load", "Generation"):
        typed, checked = getattr(keywords, f"{kind}Keywords"), getattr(options, f"{kind}Options")
        assert set(typed.__annotations__) == names(checked)
    assert set(keywords.SpeechKeywords.__annotations__) == names(SpeechOptions) | {"voice"}


def test_none_is_the_default(path):
    with runtime.load(path, "cpu", **dict.fromkeys(names(options.LoadOptions))) as model:
        given = {"max_tokens": 5, "seed": 1}
        nothing = dict.fromkeys(names(options.GenerationOptions)) | given
        assert model.generate("a", **nothing).tokens == model.generate("a", **given).tokens


def test_a_typo_gets_the_nearest_name(path):
    with pytest.raises(InputError, match="Did you mean threads"):
        runtime.load(path, thread=1)


def test_a_batch_names_its_faulty_prompt(path):
    with runtime.load(path, "cpu", context=32) as model:
        with pytest.raises(ContextError, match=r"prompts\[1\]: The prompt has 40") as caught:
            model.generate_batch(["a", [1] * 40])
        with pytest.raises(InputError, match=r"prompts\[0\].*Messages go to chat"):
            model.generate_batch([[{"role": "user", "content": "a"}]])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.tokens, copy.context) == (40, 32)


def test_all_but_the_model_can_be_pickled(path):
    with runtime.load(path, "cpu") as model:
        for value in (model.info, model.fitted, model.placement, model.generate("a", max_tokens=2)):
            assert pickle.loads(pickle.dumps(value)) == value
        with pytest.raises(TypeError, match="Load it in each process"):
            pickle.dumps(model)
