"""A seeded slice of opinfo.py's run: a few samples of every operator, in every type."""

# Scripts call these on Python's own values, or to ask about a tensor. test_torch_files.py has them.
NOT_ARITHMETIC = """
Bool Float FloatImplicit Int IntImplicit ScalarImplicit __contains__ __derive_index __getitem__
__is__ __isnot__ __not__ __range_length _assert_async _assert_tensor_metadata _local_scalar_dense
_set_item _unwrap_optional append as_tensor cpu cuda dict dim floordiv format has_torch_function
is_autocast_enabled is_floating_point item len list numel size sym_numel sym_size tensor values warn
"""


def test_no_operator_is_wrong_and_every_refusal_is_listed(koila_in_memory):
    import opinfo  # PyTorch's samples take seconds to import

    _, tally = opinfo.run(koila_in_memory, ["*"], most=2)
    assert tally.wrong == []
    assert tally.refused <= set(opinfo.MANIFEST.read_text().splitlines())
    ran = tally.operators | {name.removesuffix("_") for name in tally.operators}
    assert set(koila_in_memory.ask()["aten"]) - ran <= set(NOT_ARITHMETIC.split())


def test_the_judge_sees_small_faults():
    import torch
    from aten_calls import Run
    from opinfo_judge import Judge, evaluate

    for dtype, factor in [(torch.float32, 1.0001), (torch.float16, 1.01), (torch.bfloat16, 1.08)]:
        torch.manual_seed(0)
        inputs = [torch.linspace(-2, 2, 50, dtype=dtype).requires_grad_()]
        wanted, given = evaluate(torch.tanh, inputs)
        judge = Judge(torch.tanh, Run(inputs, given), wanted)
        for key, value in wanted.items():
            assert not judge.wrong_elements(key, value).any()
            assert judge.wrong_elements(key, value * factor).any()
            assert judge.wrong_elements(key, value * torch.nan).all()
