import argparse

import pytest

from megatron_ext import parse_args, remove_original_params


@pytest.fixture
def parser():
    parser = argparse.ArgumentParser()
    parser.add_argument_group("sizes").add_argument("--num-layers", "-n", type=int)
    exclusive = parser.add_mutually_exclusive_group()
    exclusive.add_argument("--fuse", action="store_true")
    exclusive.add_argument("--no-fuse", dest="fuse", action="store_false")
    parser.add_argument("--norm-epsilon", dest="layernorm_epsilon")
    return parser


@pytest.mark.parametrize("name", ["num_layers", "--num-layers", "-n", "num-layers"])
def test_a_removed_flag_is_gone_with_its_aliases(parser, name):
    remove_original_params(parser, name)
    assert "num-layers" not in parser.format_help()
    args, unknown = parser.parse_known_args(["-n", "--num-layers"])
    assert unknown == ["-n", "--num-layers"] and not hasattr(args, "num_layers")


def test_a_dest_removes_all_its_flags_and_an_option_string_only_its_own(parser):
    remove_original_params(parser, "--no-fuse")
    assert parser.parse_args(["--fuse"]).fuse
    remove_original_params(parser, iter(["fuse", "layernorm_epsilon"]))
    assert "fuse" not in parser.format_help()
    assert vars(parser.parse_args([])) == {"num_layers": None}


def test_an_unknown_name_removes_nothing(parser):
    with pytest.raises(ValueError, match="did you mean --num-layers"):
        remove_original_params(parser, ["fuse", "num_layer"])
    assert parser.parse_args(["--fuse"]).fuse


def test_a_provider_redefines_an_upstream_flag(argv):
    def provider(parser):
        remove_original_params(parser, ["normalization", "--optimizer"])
        parser.add_argument("--normalization", default="Mine")
        return parser

    argv("")
    args = parse_args(provider)
    assert args.normalization == "Mine" and not hasattr(args, "optimizer")
