import pytest

pytest.importorskip("transformers")

from sparsetile.integrations.transformers import register

register()
