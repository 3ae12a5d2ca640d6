import pytest

import isp2npu


@pytest.mark.parametrize("schema", [isp2npu.Recipe, isp2npu.Target])
@pytest.mark.parametrize(("version", "message"), [(99, "Upgrade"), (1, "Unknown key 'added'")])
def test_version_is_checked_before_keys(schema, version, message, tmp_path):
    path = tmp_path / "file.toml"
    path.write_text(f"added = true\nformat = {version}")
    with pytest.raises(isp2npu.InputError, match=message):
        schema.load(path)
