"""`import minigrad` defines names. Each test has a process of its own, in which nothing is imported yet."""

from .backends.test_backends import python


def test_an_alias_module_is_made_only_when_it_is_imported():
    code = """
        import sys, numpy
        finders = len(sys.meta_path)
        import minigrad

        def aliases():
            ours = {path: module for path, module in sys.modules.items() if path.startswith("minigrad")}
            return [path for path, m in ours.items() if m.__name__ != path or "__file__" not in vars(m)]

        print(aliases(), len(sys.meta_path) - finders)
        from minigrad.functions.connection import linear
        print(*aliases())
    """
    assert python(code) == "[] 1\nminigrad.functions.connection minigrad.functions.connection.linear"


def test_the_classes_are_as_their_own_modules_define_them():
    code = """
        import sys, types

        def members():
            classes = variable.Variable, function.FunctionNode, link.Link, settings.Settings
            return [dict(vars(cls)) for cls in classes], dict(settings.ALIASES)

        # The modules alone, without minigrad/__init__.py.
        sys.modules["minigrad"] = package = types.ModuleType("minigrad")
        package.__path__ = ["minigrad"]
        from minigrad.backends import settings
        from minigrad.engine import function, variable
        from minigrad.links import link

        before = members()
        exec(open("minigrad/__init__.py", encoding="utf-8").read(), vars(package))
        print(members() == before)
    """
    assert python(code) == "True"
