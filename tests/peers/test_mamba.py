"""examples/mamba_layer.py against transformers."""

import numpy as np
import pytest

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("version", [1, 2])
def test_a_prompt_and_then_steps_match_transformers(version, torch):
    import mamba_layer
    from transformers import Mamba2Config, Mamba2Model, MambaConfig, MambaModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "state_size": 10, "num_hidden_layers": 1, "vocab_size": 8, "use_bias": True}
    model = MambaModel(MambaConfig(**sizes))
    if version == 2:
        model = Mamba2Model(Mamba2Config(**sizes, num_heads=6, head_dim=16, n_groups=2, chunk_size=8))
    theirs, hidden = model.layers[0].mixer.eval(), torch.randn(2, 50, 48)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.normal_(0, 0.3)
        expected = theirs(hidden).numpy()
    weights = {name: w.numpy() for name, w in theirs.state_dict().items()}
    ours = mamba_layer.Mamba1(weights) if version == 1 else mamba_layer.Mamba2(weights, groups=2)
    state = mamba_layer.State()
    for begin, end in [(0, 2), (2, 43), *((at, at + 1) for at in range(43, 50))]:
        y, state = ours(hidden.numpy()[:, begin:end], state)
        np.testing.assert_allclose(y, expected[:, begin:end], atol=2e-5 * np.abs(expected).max(), rtol=0)
