"""Real clients, and the requests of those that cannot run here."""

import json

import numpy as np
import polars as pl
import pyogrio
import pytest
import shapely

import wakeline
from tests.server.gis.support import scattered, service, vans


def esrijson(server, name):
    asked = f"where=1=1&outFields=*&f=json&token={server.token}"
    return f"ESRIJSON:{server.url}{service(name)}/query?{asked}"


def oapif(server, name):
    return f"OAPIF:{server.url}/ogc/collections/{name}?token={server.token}"


def read(address, **options):
    meta, table = pyogrio.read_arrow(address, **options)
    geometry = meta["geometry_name"] or "wkb_geometry"
    rows = pl.DataFrame(table.drop_columns([geometry]) if meta["geometry_type"] else table)
    return rows, shapely.from_wkb(table[geometry].to_pylist()) if meta["geometry_type"] else None


@pytest.mark.parametrize("address", [esrijson, oapif])
def test_gdal_pages_through_100_000_rows_and_gets_each_once(server, address):
    rows, points = read(address(server, "many"))
    stored = vans(100_000)
    assert rows["n"].to_list() == stored["n"].to_list()
    assert rows["at"].dt.epoch("ms").to_list() == stored["at"].dt.epoch("ms").to_list()
    assert np.array_equal(shapely.get_coordinates(points), stored.select("lon", "lat").to_numpy())


@pytest.mark.parametrize("address", [esrijson, oapif])
@pytest.mark.parametrize("kind", ["lines", "polygons"])
def test_gdal_reads_the_shapes_that_were_stored(server, address, kind):
    _, shapes = read(address(server, kind))
    assert shapely.equals(shapes[:-1], scattered(kind)).all()
    assert shapes[-1] is None


@pytest.mark.parametrize("address", [esrijson, oapif])
def test_gdal_reads_odd_values_tables_and_empty_layers(server, address):
    rows, _ = read(address(server, "odd"))
    assert rows["OBJECTID"].to_list() == ["mine", "mine", None]
    assert rows["big"].to_list() == [2**53 + 1, -5, None]
    assert read(address(server, "table"))[0]["n"].to_list() == [0, 1]
    assert read(address(server, "empty"))[0].is_empty()


def test_gdal_lists_layers_and_sends_its_filters(server):
    listed = pyogrio.list_layers(f"OAPIF:{server.url}/ogc")
    assert "open" in listed[:, 0]
    assert "vans" not in listed[:, 0]
    rows, _ = read(oapif(server, "vans"), bbox=(10, 50, 11, 51), where="van = 'vv3'")
    expected = vans(300).filter(pl.col("lon") < 11, pl.col("lat") < 51, van="vv3")
    assert rows["n"].to_list() == expected["n"].to_list() != []


def test_qgis_asks_for_every_id_and_then_for_rows_by_id(client):
    (entry,) = client.get(service("many", "FeatureServer"), params={"f": "json"}).json()["layers"]
    layer = client.get(service("many", f"FeatureServer/{entry['id']}?f=json")).json()
    assert (layer["type"], layer["geometryType"]) == ("Feature Layer", "esriGeometryPoint")
    assert 10 <= layer["extent"]["xmin"] < layer["extent"]["xmax"] <= 12
    assert [f["name"] for f in layer["fields"] if f["type"] == "esriFieldTypeOID"] == ["OBJECTID"]
    address = f"{service('many')}/query"
    listed = client.get(f"{address}?f=json&where=1%3D1&returnIdsOnly=true").json()
    assert listed == {"objectIdFieldName": "OBJECTID", "objectIds": list(range(1, 100_001))}
    wanted = listed["objectIds"][50_000:50_100]
    page = client.get(
        f"{address}?f=json&objectIds={','.join(map(str, wanted))}&inSR=4326&outSR=4326"
        "&returnGeometry=true&outFields=*&returnM=false&returnZ=false"
    ).json()
    assert [each["attributes"]["OBJECTID"] for each in page["features"]] == wanted
    in_view = client.get(
        f"{address}?f=json&where=1%3D1&returnIdsOnly=true&geometry=10,50,11,51"
        "&geometryType=esriGeometryEnvelope&spatialRel=esriSpatialRelEnvelopeIntersects"
    ).json()
    expected = vans(100_000).filter(pl.col("lon") < 11, pl.col("lat") < 51)["n"] + 1
    assert in_view["objectIds"] == expected.to_list()


def test_the_feature_layer_source_reads_a_layer_with_its_keys(server, tmp_path):
    source = {"type": "feature_layer", "url": server.url + service("many"), "token": server.token}
    wakeline.run(
        {
            "sources": {"vans": {**source, "where": "n < 12000"}},
            "steps": {"before": {"tool": "calculate_field", "fields": {"step": "n - prev(n)"}}},
            "outputs": {"rows": {"type": "file", "path": str(tmp_path / "rows.jsonl")}},
        }
    )
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [row["n"] for row in rows] == list(range(12_000))
    assert {row["step"] for row in rows[10:]} == {10}
