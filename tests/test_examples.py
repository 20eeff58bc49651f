import runpy
from pathlib import Path

import sympy


def run(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))


def test_recover_a_formula():
    result = run("recover_a_formula.py")["result"]
    (x, y), (formula,) = result.variables, result.formulas
    assert {type(f) for f in formula.atoms(sympy.Function)} == {sympy.exp, sympy.sin}
    truth = sympy.exp(sympy.sin(sympy.pi * x) + y**2)
    for point in ({x: 0.3, y: -0.9}, {x: -1.7, y: 1.4}):  # also beyond the samples
        assert abs(formula.subs(point) / truth.subs(point) - 1) < 0.01


def test_refine_the_grid():
    found = run("refine_the_grid.py")
    assert found["errors"] == sorted(found["errors"], reverse=True)
    assert -5 < found["exponent"] < -3  # other seeds give -3.4 to -4.1


def test_continual_learning():
    errors = run("continual_learning.py")["errors"]
    assert max(errors["KAN"]) < 1e-4
    assert errors["MLP"][-1] < 1e-3 and min(errors["MLP"][:-1]) > 1e-2


def test_poisson():
    assert run("poisson.py")["error"] < 0.01


def test_chebyshev():
    report = run("chebyshev.py")["report"]
    assert report.clean_accuracy > 0.9 > report.robust_accuracy[0.1] + 0.1


def test_fine_grids():
    table = run("fine_grids.py")["table"]
    for pgd, apgd, suite, exact, certified in table.values():
        assert min(pgd, apgd) >= suite == exact >= certified > exact - 0.02
    assert min(table[20][:2]) > table[20][3] + 0.05


def test_certified_digits():
    table = run("certified_digits.py")["table"]
    assert all(pgd >= attacked >= certified for pgd, attacked, certified in table.values())
    for eps, gap in ((0.01, 0.02), (0.03, 0.08)):
        pgd, _, certified = table["kan", eps]
        assert pgd > 0.9 and pgd - certified <= gap
