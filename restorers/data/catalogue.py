"""The public datasets: where each comes from, and who made it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    """The `count` files of an archive whose paths end in `pattern`, a regular expression."""

    url: str
    pattern: str
    count: int
    folder: str = ""
    md5: str | None = None  # only where independent sources agree on one

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class PublicDataset:
    summary: str
    credit: str
    parts: tuple[Part, ...] = ()
    by_hand: str = ""
    """Where to get a dataset that has no plain address."""
    elsewhere: str = ""
    """Someone else's copy, for when the address fails."""


def _super_resolution(name: str, credit: str, count: int, also: str = "") -> PublicDataset:
    url = f"https://huggingface.co/datasets/eugenesiow/{name}/resolve/main/data/{name}_HR.tar.gz"
    parts = (Part(url, r"[^/]+\.png", count),)
    copies = "https://github.com/XPixelGroup/BasicSR/blob/master/docs/DatasetPreparation.md"
    return PublicDataset(f"Super-resolution{also}", credit, parts, elsewhere=copies)


def _denoising(name: str, kind: str, credit: str, count: int) -> PublicDataset:
    url = "https://github.com/cszn/FFDNet/archive/e787f46df2f374ff3591186706229cb9a0591fea.zip"
    part = Part(url, rf"testsets/{name}/[^/]+\.(png|tif)", count)
    return PublicDataset(f"{kind} denoising", credit, (part,))


def _berkeley(splits: str, count: int) -> tuple[Part]:
    url = "https://github.com/BIDS/BSDS500/archive/a04b7c6c3a9f0ace74bf205c72a43d32e1c72722.zip"
    in_test_sets = "302003|12003|100075|105019"
    return (Part(url, rf"data/images/({splits})/(?!({in_test_sets})\.)\d+\.jpg", count),)


def _div2k(split: str, count: int, md5: str) -> Part:
    folder = f"DIV2K_{split}_HR"
    url = f"https://data.vision.ee.ethz.ch/cvl/DIV2K/{folder}.zip"
    return Part(url, r"\d{4}\.png", count, folder, md5)


def _pairs(summary: str, credit: str, url: str) -> PublicDataset:
    advice = f"follow {url}, and put the pairs, laid out as in docs/tasks.md,"
    return PublicDataset(summary, credit, by_hand=advice)


_FLICKR2K = Part(
    "https://cv.snu.ac.kr/research/EDSR/Flickr2K.tar", r"Flickr2K_HR/\d+\.png", count=2650
)
# FFDNet's copy is cropped to 500×500.
_KODAK = Part(
    "https://github.com/MohamedBakrAli/Kodak-Lossless-True-Color-Image-Suite/archive/"
    "dd2e1105fe8d9afe1120cd7e4c0e5e41f509a81b.zip",
    r"PhotoCD_PCD0992/\d+\.png",
    count=24,
)
_PROMPTIR = "https://github.com/va1shn9v/PromptIR"
_DPDD = "https://github.com/Abdullah-Abuolaim/defocus-deblurring-dual-pixel"
_BERKELEY = "Martin et al. 2001, Arbeláez et al. 2011"

DATASETS = {
    "DIV2K": PublicDataset(
        "800 training and 100 validation photos",
        "Agustsson and Timofte 2017",
        (
            _div2k("train", 800, "bdc2d9338d4e574fe81bf7d158758658"),
            _div2k("valid", 100, "9fcdda83005c5e5997799b69f955ff88"),
        ),
        elsewhere="https://huggingface.co/datasets/yangtao9009/DIV2K",
    ),
    "Flickr2K": PublicDataset(
        "2,650 training photos; with DIV2K, DF2K",
        "Lim et al. 2017",
        (_FLICKR2K,),
        elsewhere="https://huggingface.co/datasets/yangtao9009/Flickr2K",
    ),
    "BSDS200": PublicDataset("196 small training photos", _BERKELEY, _berkeley("train", 196)),
    "BSD400": PublicDataset("BSDS200 and 200 more", _BERKELEY, _berkeley("train|test", 396)),
    "WED": PublicDataset(
        "4,744 training photos",
        "Ma et al. 2017",
        by_hand="unpack the pristine images of the Waterloo Exploration Database, from "
        "http://ivc.uwaterloo.ca/database/WaterlooExploration/exploration_database_and_code.rar",
    ),
    "Set5": _super_resolution("Set5", "Bevilacqua et al. 2012", 5),
    "Set14": _super_resolution("Set14", "Zeyde et al. 2010", 14),
    "BSD100": _super_resolution("BSD100", "Martin et al. 2001", 100),
    "Urban100": _super_resolution("Urban100", "Huang et al. 2015", 100, " and denoising"),
    "Manga109": PublicDataset(
        "Super-resolution",
        "Matsui et al. 2017",
        by_hand="apply at http://www.manga109.org, and put the 109 cover images",
    ),
    "Set12": _denoising("Set12", "Grey", "Zhang et al. 2017", 12),
    "BSD68": _denoising("BSD68", "Grey", "Martin et al. 2001", 68),
    "CBSD68": _denoising("CBSD68", "Colour", "Martin et al. 2001", 68),
    "Kodak24": PublicDataset("Colour denoising", "Eastman Kodak", (_KODAK,)),
    "McMaster": _denoising("McMaster", "Colour", "Zhang et al. 2011", 18),
    "DPDD": _pairs("Defocus deblurring", "Abuolaim and Brown 2020", _DPDD),
    "Rain100L": _pairs("Deraining", "Yang et al. 2017", _PROMPTIR),
    "RESIDE": _pairs("Dehazing, the outdoor training set", "Li et al. 2019", _PROMPTIR),
    "SOTS": _pairs("Dehazing, the outdoor test set", "Li et al. 2019", _PROMPTIR),
    "GoPro": _pairs(
        "Motion deblurring", "Nah et al. 2017", "https://seungjunnah.github.io/Datasets/gopro"
    ),
    "LOL": _pairs("Low light", "Wei et al. 2018", "https://daooshee.github.io/BMVC2018website"),
}


def public_name(name: str) -> str | None:
    return next((each for each in DATASETS if each.casefold() == name.casefold()), None)


def how_to_get(name: str) -> str | None:
    """What to do about a public dataset that is missing; None for any other name."""
    if (known := public_name(name)) is None:
        return None
    if by_hand := DATASETS[known].by_hand:
        return f"{by_hand} in the data root's folder {known}"
    return f"`attnzoo data {known}` downloads it"
