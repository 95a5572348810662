"""The band tables of ISIS and PDS labels, and the file names of delivered products."""

import numpy as np
import pytest
import rasterio
from cubes import load_cube, save_cube

from hsiclean.io import find_rasters

CUBE = np.arange(60, dtype="<i2").reshape(3, 4, 5)
ISIS_LABEL = """Object = IsisCube
  Object = Core
    {pointer}
    Format = BandSequential
    Group = Dimensions
      Samples = 5
      Lines = 4
      Bands = 3
    End_Group
    Group = Pixels
      Type = SignedWord
      ByteOrder = Lsb
    End_Group
  End_Object
  Group = Instrument
    Center = (1, 2, 3)
  End_Group
  Group = BandBin
    {band_bin}
  End_Group
End_Object
End
"""
ENMAP_ID = "ENMAP01-____L2A-DT0000000001_20220612T105735Z_001_V010303_20230922T131826Z-"


@pytest.mark.parametrize("is_detached", [False, True])
@pytest.mark.parametrize(
    ("band_bin", "expected_nm", "expected_relative_fwhm"),
    [
        ("Center = (0.5, 1.0,\n      2.0)", [500, 1000, 2000], None),
        ("Center = (500, 1000, 2000) <nm>\n    Width = (5, 5, 10) <nm>", [500, 1000, 2000], 0.01),
        ("Center = (0.5 <um>, 1.0 <um>, 2.0-\n      0 <um>)\n    Width = 10 <nm>", [500, 1000, 2000], 0.02),
        ("# Center = (7, 8, 9)\n    FilterCenter = (50, 60, 70)\n    Unit = NANOMETER", [50, 60, 70], None),
        ("Center = (1.0, 1.0, 1.0)", None, None),
        ("Center = (0.5, 1.0)", None, None),
    ],
)
def test_isis_band_bin_gives_wavelengths(tmp_path, band_bin, expected_nm, expected_relative_fwhm, is_detached):
    pointer = "StartByte = 1\n    ^Core = moon.cub" if is_detached else "StartByte = 1025"
    label = ISIS_LABEL.format(pointer=pointer, band_bin=band_bin).encode().ljust(1024)
    (tmp_path / "moon.cub").write_bytes((b"" if is_detached else label) + CUBE.tobytes())
    if is_detached:
        (tmp_path / "moon.lbl").write_bytes(label)
    cube, metadata = load_cube(tmp_path / "moon.cub")
    np.testing.assert_array_equal(cube, CUBE)
    if expected_nm is None:
        assert metadata.wavelengths is None
    else:
        np.testing.assert_allclose(metadata.get_wavelengths_nm(), expected_nm)
    relative_fwhm = metadata.fwhm and metadata.fwhm[0] / metadata.wavelengths[0]
    assert relative_fwhm == pytest.approx(expected_relative_fwhm)


def write_pds4_label(path, data_name, band_bins=""):
    axes = "".join(
        f"<Axis_Array><axis_name>{name}</axis_name><elements>{size}</elements>"
        f"<sequence_number>{number}</sequence_number></Axis_Array>"
        for number, name, size in zip((1, 2, 3), ("Band", "Line", "Sample"), CUBE.shape, strict=True)
    )
    path.write_text(
        '<?xml version="1.0"?><Product_Observational xmlns="http://pds.nasa.gov/pds4/pds/v1">'
        f"<File_Area_Observational><File><file_name>{data_name}</file_name></File><Array_3D_Spectrum>"
        '<offset unit="byte">0</offset><axes>3</axes><axis_index_order>Last Index Fastest</axis_index_order>'
        f"<Element_Array><data_type>SignedLSB2</data_type></Element_Array>{axes}{band_bins}"
        "</Array_3D_Spectrum></File_Area_Observational></Product_Observational>"
    )
    return path


@pytest.mark.parametrize(
    ("label_name", "header_name"), [("a.xml", "a.hdr"), ("a.xml", "a.img.hdr"), ("product.xml", "a.hdr")]
)
def test_envi_header_of_the_data_file_completes_a_pds4_label(tmp_path, label_name, header_name):
    save_cube(tmp_path / "a.hdr", CUBE, wavelengths=[500, 600, 700], good_bands=[1, 0, 1]).rename(
        tmp_path / header_name
    )
    cube, metadata = load_cube(write_pds4_label(tmp_path / label_name, "a.img"))
    np.testing.assert_array_equal(cube, CUBE)
    assert (metadata.wavelengths, metadata.good_bands) == ((500, 600, 700), (True, False, True))


@pytest.mark.parametrize("name", ["a.xml", "a.hdr"])
def test_pds4_band_bins_give_wavelengths(tmp_path, name):
    save_cube(tmp_path / "a.hdr", CUBE)
    band_bins = "".join(
        f'<Band_Bin><band_width unit="nm">9</band_width><center_wavelength unit="nm">{center}</center_wavelength>'
        "</Band_Bin>"
        for center in (50, 60, 70)
    )
    write_pds4_label(tmp_path / "a.xml", "a.img", band_bins)
    _, metadata = load_cube(tmp_path / name)
    assert (metadata.get_wavelengths_nm().tolist(), metadata.fwhm) == ([50, 60, 70], (9, 9, 9))


@pytest.mark.parametrize("prefix", [ENMAP_ID, ""], ids=["prefixed", "unprefixed"])
@pytest.mark.parametrize(
    ("ending", "driver"),
    [(".TIF", "GTiff"), (".GEOTIFF", "GTiff"), ("_COG.tiff", "GTiff"), (".JPEG2000", "JP2OpenJPEG"), (".BIL", "ENVI")],
)
def test_enmap_l2a_opens_under_each_name_with_its_background_value(tmp_path, prefix, ending, driver):
    bands = "".join(f"<bandID><wavelengthCenterOfBand>{center}</wavelengthCenterOfBand></bandID>" for center in "567")
    (tmp_path / f"{prefix}METADATA.XML").write_text(
        "<level_X><base><level>L2A</level></base><specific><backgroundValue>0</backgroundValue>"
        f"<bandCharacterisation>{bands}</bandCharacterisation></specific></level_X>"
    )
    image = tmp_path / f"{prefix}SPECTRAL_IMAGE{ending}"
    with rasterio.open(image, "w", driver, 5, 4, 3, dtype="int16") as dataset:
        dataset.write(CUBE)
    save_cube(tmp_path / f"{prefix}QL_PIXELMASK.TIF", CUBE)
    assert len(find_rasters(tmp_path)) == 1
    for path in (tmp_path, image, tmp_path / f"{prefix}METADATA.XML"):
        _, metadata = load_cube(path)
        assert (metadata.wavelengths, metadata.nodata) == ((5, 6, 7), -32768)


def test_unrelated_metadata_xml_is_not_read_as_enmap(tmp_path):
    (tmp_path / "metadata.xml").write_text("<notes/>")
    assert load_cube(save_cube(tmp_path / "spectral_image.tif", CUBE))[1].format == "GeoTIFF"


def test_directory_search_omits_masks_quicklooks_and_geometry(tmp_path):
    aviris_3, aviris_ng, classic = "AV320231006t181013_005_", "ang20170323t202244_", "f080702t01p00r08rdn_c_sc01_"
    scene_names = [
        *(aviris_3 + name for name in ("L1B_RDN_cbeae6f8_RDN.nc", "L2A_OE_f576f24d_RFL_ORT.nc")),
        *(aviris_ng + name for name in ("rdn_v2p9_img.hdr", "corr_v2p9_img.hdr", "rfl_mask_applied.tif")),
        classic + "ort_img.hdr",
        "EMIT_L2A_RFL_001_20241006T165148_2428011_003.nc",
        "field_mask.tif",
    ]
    ancillary_names = [
        *(aviris_3 + name for name in ("L1B_RDN_cbeae6f8_BANDMASK.nc", "L1B_RDN_cbeae6f8_RDN_QL.tif")),
        *(aviris_3 + name for name in ("L2A_OE_f576f24d_UNC_ORT.nc", "L2A_OE_f576f24d_RFL_ORT_QL.tif")),
        *(aviris_3 + name for name in ("L1B_RDN_cbeae6f8_CLOUDMASK.nc", "L2A_OE_f576f24d_RFL_ORT_QUICKLOOK.tif")),
        *(aviris_ng + f"rdn_v2p9_{name}.hdr" for name in ("glt", "igm", "loc", "obs", "obs_ort")),
        aviris_ng + "h2o_v2p9_img.hdr",
        classic + "ort_glt.hdr",
        "EMIT_L2A_MASK_001_20241006T165148_2428011_003.nc",
        "EMIT_L2B_MIN_001_20241006T165148_2428011_003.nc",
        "emit20220810t034103_o22203_s000_l2a_rfluncert_b0106_v01.hdr",
    ]
    for name in (*scene_names, *ancillary_names):
        (tmp_path / name).touch()
        if name.endswith(".hdr"):
            (tmp_path / name).with_suffix(".img" if name.startswith("emit") else "").touch()
    assert [path.name for path in find_rasters(tmp_path)] == sorted(scene_names)


@pytest.mark.parametrize("geotransform", [None, (10, 2, 0, 20, 0, -2)])
def test_pnm_has_a_transform_only_if_it_declares_one(tmp_path, geotransform):
    (tmp_path / "a.pgm").write_bytes(b"P5 5 4 255\n" + bytes(20))
    (tmp_path / "a.pgm.aux.xml").write_text('<PAMDataset><Metadata><MDI key="a">b</MDI></Metadata></PAMDataset>')
    if geotransform:
        (tmp_path / "a.wld").write_text("2\n0\n0\n-2\n11\n19\n")
    transform = load_cube(tmp_path / "a.pgm")[1].transform
    assert (transform and transform.to_gdal()) == geotransform
