"""A newcomer's slips with a trained text model."""

import kit
import pytest
import transformers

both = pytest.mark.parametrize("name", ["chargclm", "riemann"])


@both
def test_generate_refuses_a_list_of_messages_and_a_negative_option(name):
    model = kit.module(name).load(kit.tiny(name, "run"))
    with pytest.raises(TypeError, match="one string"):
        model.generate([{"role": "user", "content": "Hi"}])
    with pytest.raises(ValueError, match="negative"):
        model.generate("Hi", temperature=-1)


@both
def test_init_from_names_the_model_to_use_and_a_missing_folder_is_named(name, capsys):
    kit.run(name, kit.TINY[name], "--stop-at 1")
    kit.tiny(name, "other", "--stop-at 2")
    kit.run(name, "--demo --init-from other --generate Hi --max-new 1")
    assert "using the weights in other/" in capsys.readouterr().err
    assert "typo: no such" in kit.refused(capsys, name, "--out typo --generate Hi")


def test_transformers_pipeline_stays_inside_the_positions_of_a_small_export():
    kit.tiny("riemann", "run")
    kit.run("riemann", "--out run --export export")
    [result] = transformers.pipeline("text-generation", "export")("It was a", eos_token_id=None)
    assert result["generated_text"].startswith("It was a")
