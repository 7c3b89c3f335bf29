"""Tables of points, as editors, spreadsheets and data libraries write them."""

import numpy as np
import pytest

from lattice_flows import InputError
from lattice_flows.storage.point_tables import read_points

ROWS = [(31.1, 35.5), (-12.25, -170.1), (90.0, 0.0), (0.5, 100.0)]


def format_rows(template):
    return "".join(template.format(*row, east=round(row[1] % 360, 6)) + "\n" for row in ROWS)


PLAIN = format_rows("{0},{1}")


def read_content(tmp_path, content, space="sphere", **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_points(path, space, **{"degrees": True} | options)


def test_latitude_and_longitude_give_unit_vectors(tmp_path):
    x, y, z = read_content(tmp_path, PLAIN).points
    np.testing.assert_allclose(np.degrees(np.arcsin(z)), [row[0] for row in ROWS])
    np.testing.assert_allclose(np.degrees(np.arctan2(y, x)), [row[1] for row in ROWS])
    np.testing.assert_allclose(
        read_points(np.radians(ROWS), "sphere").points, [x, y, z], atol=1e-15
    )


@pytest.mark.parametrize(
    "content",
    [
        "# source, 2024\nLATITUDE,LONGITUDE\n" + PLAIN,
        "Events of 2024,\n,\nlat,lon\n" + PLAIN.replace("\n", "\r\n,\r\n\r\n"),
        ("lat,lon\n" + PLAIN).encode("utf-8-sig"),
        format_rows("{0}\t{1}").encode("utf-16"),
        ("Länge;Breite\n" + format_rows("{1};{0}").replace(".", ",")).encode("cp1252"),
        format_rows('"{0}","{1}"').replace(".", ","),
        format_rows("{0} {1}").replace(".", ","),
        "Longitude (deg)  Latitude (deg)\n" + format_rows("  {1}   {0} "),
        "# lon lat\n" + format_rows("{1:e} {0:e}"),
        "lng,lat\ndeg,deg\n" + format_rows("{1}, {0}"),
        "site,lon,depth,lat\n" + format_rows('"Town, Country",{1},,{0}'),
        ",0,1\n" + format_rows("7,{0},{1}"),
        format_rows("{0},{east},"),
        PLAIN.replace("-", "−").replace("\n", "\r"),
    ],
)
def test_variants_give_the_same_points(content, tmp_path):
    expected = read_content(tmp_path, PLAIN).points
    np.testing.assert_array_equal(read_content(tmp_path, content).points, expected)


def test_columns_are_selected_by_name_or_number(tmp_path):
    content = "residue,psi,phi\n" + format_rows("ALA,{1},{0}")
    actual = read_content(tmp_path, content, "torus", columns=["Phi", 2]).points
    np.testing.assert_allclose(actual, np.radians(ROWS).T % (2 * np.pi))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("lat,lon\n\n" + PLAIN + "nan,3\n", {}, r"row 5 \(line 7\).*NaN"),
        ("lat,lon\n#N/A,3\n" + PLAIN, {}, r"row 1 \(line 2\)"),
        ("NA,NA\n" + PLAIN, {}, r"row 1 \(line 1\)"),
        (PLAIN + "90.5,3\n", {}, r"row 5 \(line 5\).*latitude"),
        (PLAIN + "3,-999\n", {}, r"row 5 \(line 5\).*360"),
        ("1,2,3\n" + PLAIN, {}, "line 1.*2 fields"),
        (PLAIN, {"degrees": False}, "add --degrees"),
        ("lat (°),lon (°)\n0.5,1.5\n", {"degrees": False}, "says degrees"),
        ("0.5,1.5\n" * 20, {}, "look like radians"),
        (format_rows("{1},{0}"), {}, "--columns 2,1"),
        ("theta,phi\n20.5,30.5\n", {}, "polar angle"),
        ("0,0,1.0\n0,0.6,0.7\n", {"degrees": False}, r"row 2 \(line 2\).*unit vector"),
        ("a,b\n" + PLAIN.replace(".", ","), {"space": "torus"}, "Decimal commas"),
        ("12,50\n13,05\n", {"space": "torus"}, "decimal comma"),
        ("".join(f"{row},7.5\n" for row in range(20)), {"space": "torus"}, "counts the rows"),
        (PLAIN, {"columns": ["lat", 2]}, "--columns lat,2"),
        ("lat,lon\n", {}, "no rows"),
        (b"PK\3\4\24\0\0\0", {}, "Save it as CSV"),
    ],
)
def test_invalid_tables_are_rejected_with_the_cause(content, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, content, **options)


def test_npy_files_are_read_and_never_unpickled(tmp_path):
    np.save(path := tmp_path / "angles.npy", np.float32([-1, 2]))
    np.testing.assert_allclose(read_points(path, "torus").points, [[2 * np.pi - 1, 2]])
    np.save(path, np.array([1.0, None]))
    with pytest.raises(InputError, match="cannot be read"):
        read_points(path, "torus")
