"""A model's projector is found with it, and another model's is never taken for it."""

import pytest

from sfi_gguf.models.projectors import projector_among


@pytest.mark.parametrize(
    ("others", "in_repository", "found"),
    [
        (["mmproj-Seer-4B-f16.gguf", "Other-Q4_0.gguf", "mmproj-Other-f16.gguf"], False, "mmproj-Seer-4B-f16.gguf"),
        (["Seer-4B.mmproj-f16.gguf", "Seer-4B.mmproj-Q8_0.gguf"], False, "Seer-4B.mmproj-Q8_0.gguf"),
        (["mmproj-model-f16.gguf", "Seer-4B-Q8_0.gguf"], False, "mmproj-model-f16.gguf"),
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"], True, "mmproj-F16.gguf"),
        (["mmproj-maker_seer-f16.gguf"], True, "mmproj-maker_seer-f16.gguf"),
        (["mmproj-F16.gguf", "Other-Q4_0.gguf"], False, None),
        (["mmproj-Seer-12B-f16.gguf"], False, None),
        (["mmproj.txt"], True, None),
    ],
)
def test_which_file_is_the_models(others, in_repository, found):
    model = "Seer-4B-Q4_K_M.gguf"
    assert projector_among([model, *others], model, are_one_family=in_repository) == found
