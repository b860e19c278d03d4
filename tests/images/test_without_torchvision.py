"""A program that has no use for torchvision."""

from loader_kit import run_script


def test_neither_library_is_imported_and_a_stub_does_no_harm(tmp_path):
    script = """
        import sys, types, fastloader
        loader = fastloader.DataLoader(range(4), 4, num_workers=1, multiprocessing_context="fork")
        print(*loader, {"PIL", "torchvision"} & sys.modules.keys())
        sys.modules["torchvision"] = types.ModuleType("torchvision")
        print(*loader, loader.stats().shortcuts["torchvision"].partition(" (")[0])
    """
    assert run_script(tmp_path, script).splitlines() == [
        "tensor([0, 1, 2, 3]) set()",
        "tensor([0, 1, 2, 3]) not used: torchvision is not as expected",
    ]


def test_no_error_in_importing_a_shortcut_reaches_the_loader(tmp_path):
    script = """
        import sys, types, fastloader
        class Odd(types.ModuleType):
            def __getattr__(self, name):
                raise TypeError if name == "__path__" else AttributeError
        sys.modules["torchvision"] = Odd("torchvision")
        loader = fastloader.DataLoader(range(4), 4)
        print(*loader, loader.stats().shortcuts["torchvision"].partition(" (")[0])
    """
    expected = "tensor([0, 1, 2, 3]) not used: torchvision is not as expected"
    assert run_script(tmp_path, script).strip() == expected
