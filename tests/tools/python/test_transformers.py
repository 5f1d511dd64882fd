import pytest
import torch
import transformers
from fitting import both, close, pair


def language_model():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def test_outputs_checkpointing_and_saving(tmp_path):
    plain, fitted = pair(language_model())
    tokens = torch.randint(64, (3, 9))

    def work(model):
        model.gradient_checkpointing_enable()
        output = model(input_ids=tokens, labels=tokens, output_hidden_states=True)
        output.loss.backward()
        assert type(output) is transformers.modeling_outputs.CausalLMOutputWithPast
        return output.to_tuple()

    both(plain, fitted, work)
    fitted.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    close(loaded.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_spares_the_rotary_angles(dtype):
    plain, fitted = pair(language_model())
    tokens, positions = torch.randint(64, (3, 9)), torch.arange(9)[None] + 70_001
    outputs = []
    for model in (plain, fitted):
        with torch.autocast("cpu", dtype):
            outputs.append(model(input_ids=tokens, position_ids=positions, labels=tokens))
        (outputs[-1].loss * 1024).backward()
    close(outputs[1].loss, outputs[0].loss, 1e-3)
    assert outputs[1].logits.dtype == dtype
    for ours, theirs in zip(fitted.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 0.03 * theirs.grad.norm()


def test_generate_keeps_its_cache_and_stops_compiling():
    plain, fitted = pair(language_model().eval())
    prompt, options = torch.randint(3, 64, (2, 4)), {"min_new_tokens": 20, "max_new_tokens": 20}
    assert torch.equal(fitted.generate(prompt, **options), plain.generate(prompt, **options))
    fitted.generate(prompt, min_new_tokens=9, max_new_tokens=9)
    plans = set(fitted.plans)
    fitted.generate(prompt, min_new_tokens=30, max_new_tokens=30)
    assert set(fitted.plans) == plans and len(plans) < 10
    assert fitted(prompt).past_key_values.get_seq_length() == 4
