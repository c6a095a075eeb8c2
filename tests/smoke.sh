#!/bin/sh
# Each script from a shell, copied with common.py into an empty folder: train, stop, resume, use.
# There is no network and no compiler.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CC=none CXX=none HF_HUB_OFFLINE=1 XDG_CACHE_HOME="$work/cache"

smoke() {  # the script's name, the flags that shorten its demo, then the flags that use its model
    name=$1 short=$2
    shift 2
    mkdir "$work/$name"
    cd "$work/$name"
    cp "$root/train_$name.py" "$root/common.py" .
    if [ "$name" = tabulm ]; then cp -R "$root/extras" .; fi  # for --ask
    printf '十二\n' > lines.txt
    printf 'Akarere,Inka\nHuye,5\nNyanza,7\n' > table.csv
    "$python" "train_$name.py" --demo --out run $short --stop-at 3 --log-every 1
    "$python" "train_$name.py" --demo --out run $short --resume --log-every 1 > /dev/null
    test "$(grep -c '"loss"' run/train_log.jsonl)" -eq 6
    test -n "$("$python" "train_$name.py" --out run "$@")"
    echo "$name: ok"
}

smoke chargclm "--epochs 2 --steps-per-epoch 3" --generate "The " --max-new 20
smoke riemann "--max-steps 6" --generate "The" --max-new 5
smoke armt "--steps 6 --stage-a 2" --translate lines.txt
smoke voxcpm "--num_iters 6" --say "do mi" --max_len 3
smoke tabulm "--num-iters 6 --qa-questions 16" --ask "Vuga Inka ya Huye." --table table.csv
