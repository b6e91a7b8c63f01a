#!/usr/bin/env bash
# Installs the working tree from a wheel, an sdist and a git URL into a new environment, and uses each install
# read-only, away from the checkout.
#
#   scripts/check_installs.sh [SITE_PACKAGES]
#
# SITE_PACKAGES already holds the dependencies, and no extra. Without it, they are installed once.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
dependencies=${1:+$(realpath "$1")}
scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT
trap 'echo "check_installs.sh failed at line $LINENO" >&2' ERR
cd "$scratch"
unset PYTHONPATH NUMBA_CACHE_DIR XDG_CACHE_HOME

obeying_permissions=()
if [ "$(id -u)" = 0 ]; then
  obeying_permissions=(setpriv --bounding-set=-dac_override --inh-caps=-dac_override)
fi

as_user() { HOME=$scratch/home "${obeying_permissions[@]}" "$@"; }

# expect STATUS TEXT COMMAND...
expect() {
  local status=0
  as_user "${@:3}" >output 2>&1 || status=$?
  if [ "$status" != "$1" ] || ! grep -qF -- "$2" output || grep -q Traceback output; then
    cat output >&2
    echo "Expected status $1 and '$2' from: ${*:3}" >&2
    exit 1
  fi
}

# A repository of what git does not ignore, so that no stale build output can stand in for a missing file.
git init -q --bare repository.git
snapshot=(git --git-dir="$scratch/repository.git" --work-tree="$checkout" -C "$checkout")
"${snapshot[@]}" add --all
"${snapshot[@]}" -c user.name=check -c user.email=check@localhost -c commit.gpgsign=false commit -qm "The working tree"
git clone -q repository.git clone

python3 -m venv env
site=$(env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$dependencies" >"$site/dependencies.pth"
pip=(env/bin/python -m pip --quiet)
"${pip[@]}" install build
env/bin/python -m build --sdist --wheel --outdir dist clone >output 2>&1 || { cat output >&2 && exit 1; }

ttn=env/bin/ttn
tiny=(--device=cpu --set=topics.count=6 --set=train.{steps=60,warmup=2,batch_size=16} '--set=model.channels=[16,16,16,16,32]'
  --set=model.{hidden=32,dropout=0.1,crop_size=67,image_size=80})
mkdir home # shared, so that Numba compiles once

for source in dist/*.whl dist/*.tar.gz "git+file://$scratch/repository.git"; do
  chmod -R u+w env
  rm -rf work
  [ ! -e $ttn ] || "${pip[@]}" uninstall --yes ttn-fast
  "${pip[@]}" install "$source"
  diff -r -x __pycache__ clone/ttn_fast "$site/ttn_fast" # kernels/ and csrc/ too, through their links
  [ ! -e "$site/kernels" ]

  chmod -R a-w env
  expect 1 "Permission denied" touch "$site/ttn_fast/kernels/__pycache__/written"
  expect 0 "KERNEL scan" env/bin/python -c '
from pathlib import Path
from ttn_fast.apps.demo import draw_corpus
from ttn_fast.kernels.cuda import source_code
draw_corpus(Path("work/source"), 60)
print(source_code("kl_topk"))'
  expect 0 "60 images" $ttn run work/source/articles.jsonl --out work/out "${tiny[@]}"
  expect 0 "images/space" $ttn search work/out/index --text "planet orbit moon" -k 1
  echo "Passed: $source"
done

[ -n "$(find home -name 'estep*.nbi')" ]
chmod -R a-w home
expect 0 "NUMBA_CACHE_DIR" $ttn search work/out/index --text "planet orbit moon" -k 1
grep -q "images/space" output
chmod -R u+w home
echo "Passed: Numba's cache, with and without a home to write in"

{ printf 'ZIM\x04' && head -c 100 /dev/zero; } >work/empty.zim
train=(train work/out/targets --out work/new --device=cpu)
expect 2 'pip install ".[zim]"` in the ttn-fast clone, or `pip install "libzim>=' $ttn ingest work/empty.zim --out work/new
expect 2 'pip install ".[onnx]"' $ttn export work/out/model --format onnx --out work/new.onnx
expect 2 'pip install ".[detect]"' $ttn eval voc-detect work/out/model work/source
expect 2 'pip install ".[pretrained]"' $ttn "${train[@]}" --recipe pretrained
expect 2 'pip install ".[cuda1' $ttn "${train[@]}" "${tiny[@]}" --set feed.loader=dali
echo "Passed: each missing extra gives its install command"
