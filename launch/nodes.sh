#!/usr/bin/env bash
# Run a torchrun job as several nodes on one machine, joined by links of a limited rate.
#
# Each node is a network namespace whose eth0 leads to a bridge in one more namespace. None has a
# name, and all processes live in a PID namespace, so the kernel removes it all when that ends.
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: launch/nodes.sh [options] [--] [torchrun's options] script.py | -m module [arguments]

  --nodes N            how many nodes, at most 250 (default 2)
  --ranks-per-node N   ranks on each (default 1), or one number for each node, such as 2,1
  --rate RATE          of each node's link, each way: 1gbit (default), 2.5gbit, 100mbit, none
  --check              only find out whether namespaces can be made here

PYTHON names the interpreter (default: the checkout's .venv, else python3).
TEXT
}

fail() {
    echo "nodes.sh: $1" >&2
    exit "${2:-2}"
}

readonly UNAVAILABLE=69 SUBNET=10.0.0 MTU=9000 GRACE_SECONDS=10

parse() {
    nodes='' ranks=1 rate=1gbit check=false
    while (($#)); do
        case $1 in
            --nodes=* | --ranks-per-node=* | --rate=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
        esac
        case $1 in
            --nodes) nodes=${2:-nothing} ;;
            --ranks-per-node) ranks=${2:-nothing} ;;
            --rate) rate=${2:-nothing} ;;
            --check) check=true && shift && continue ;;
            -h | --help) usage && exit ;;
            --) shift && break ;;
            *) break ;;
        esac
        shift 2 || fail "$1 needs a value"
    done
    job=("$@")

    local count='[1-9][0-9]{0,2}'
    [[ $ranks =~ ^$count(,$count)*$ ]] ||
        fail "--ranks-per-node takes a number from 1 to 999, or a list such as 2,1, but got $ranks"
    IFS=, read -ra ranks_on <<<"$ranks"
    : "${nodes:=$((${#ranks_on[@]} > 1 ? ${#ranks_on[@]} : 2))}"
    [[ $nodes =~ ^$count$ ]] && ((nodes <= 250)) ||
        fail "--nodes takes a number from 1 to 250, but got $nodes"
    ((${#ranks_on[@]} == 1 || ${#ranks_on[@]} == nodes)) ||
        fail "--ranks-per-node lists ${#ranks_on[@]} nodes, but --nodes is $nodes"

    if [[ ${rate,,} =~ ^([0-9]{1,6})(\.([0-9]{1,3}))?([mg])bit$ ]]; then
        local thousandths=${BASH_REMATCH[3]}000
        kbit=$((10#${BASH_REMATCH[1]}${thousandths:0:3}))
        [[ ${BASH_REMATCH[4]} == m ]] || kbit=$((kbit * 1000))
        ((kbit >= 1000 && kbit <= 400000000)) || fail "--rate goes from 1mbit to 400gbit, not $rate"
    elif [[ $rate != none ]]; then
        fail "--rate takes a value such as 1gbit, 100mbit or none, but got $rate"
    fi
    $check || ((${#job[@]})) || fail "there is no job to run"$'\n'"$(usage)"
}

# Sets `isolate` to an unshare command that works here.
find_isolation() {
    local tool user cause
    for tool in unshare nsenter setsid mount ip tc; do
        command -v $tool >/dev/null ||
            fail "needs util-linux and iproute2, but $tool is missing" $UNAVAILABLE
    done
    for user in '' --map-root-user; do
        isolate=(unshare $user --net --pid --mount-proc --kill-child)
        cause=$("${isolate[@]}" sh -ec 'ip link add switch type bridge
            ip link add port type veth peer name eth0
            tc qdisc add dev port root tbf rate 1gbit burst 128k limit 1m' 2>&1) && return
    done
    fail "cannot make network namespaces with limited links here ($cause).
Run as root (in a container: a privileged one), or allow user namespaces: see the sysctls
user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns." $UNAVAILABLE
}

on_node() { nsenter --target "${holders[$1]}" --net "${@:2}"; }

# Arguments: a command that runs tc in the right namespace, then the interface.
limit() {
    [[ $rate != none ]] || return 0
    # A burst of 0.5 ms covers the timer's delays; it must also hold a 64 KiB offloaded packet.
    local burst=$((kbit / 16 > 80000 ? kbit / 16 : 80000))
    # The queue is too long to drop packets, whose repetition would inflate the counters.
    "${@:1:$#-1}" qdisc add dev "${!#}" root tbf rate "${kbit}kbit" burst $burst limit 256m
}

build_network() {
    local node hosts
    hosts=$(mktemp)
    ip link add switch mtu $MTU type bridge mcast_snooping 0
    ip link set switch up
    for ((node = 0; node < nodes; node++)); do
        read -r < <(exec unshare --net sh -c 'echo; exec sleep infinity')
        holders[node]=$!
        ip link add port$node mtu $MTU type veth peer name eth0 mtu $MTU netns $!
        ip link set port$node master switch up
        on_node $node ip address add $SUBNET.$((node + 1))/24 dev eth0
        on_node $node ip link set eth0 up
        # Linux's default, where the kernel has it: a host's BBR would pace below the link's rate.
        on_node $node ip route replace $SUBNET.0/24 dev eth0 congctl cubic 2>/dev/null || true
        # Traffic to a node's own address takes lo, where it is neither limited nor counted.
        on_node $node ip link set lo up
        limit on_node $node tc eth0
        limit tc port$node
        printf "%s node$node\n" {,::ffff:}$SUBNET.$((node + 1)) >>"$hosts"
    done
    # torch's store looks up every peer's name, and warns if there is none. The mount is private.
    cat /etc/hosts >>"$hosts" && mount --bind "$hosts" /etc/hosts || true
    rm "$hosts"
}

start_job() {
    local node
    for ((node = 0; node < nodes; node++)); do
        FP8COMM_NODE=node$node NCCL_HOSTID=node$node \
            GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0 NCCL_NET=Socket \
            nsenter --target "${holders[node]}" --net "$PYTHON" -m torch.distributed.run \
            --nnodes "$nodes" --node-rank $node --nproc-per-node "${ranks_on[node]:-$ranks}" \
            --master-addr $SUBNET.1 --master-port 29500 "${job[@]}" </dev/null &
        running[node]=$!
    done
}

# Returns the status of the first node that fails, or 1 if standard input closes first.
await_job() {
    local node
    while ((${#running[@]})); do
        read -rt 0.2 || (($? > 128)) || return 1
        for node in "${!running[@]}"; do
            kill -0 "${running[node]}" 2>/dev/null && continue
            set -- "${running[node]}"
            unset 'running[node]'
            wait "$1" || return
        done
    done
}

stop_job() {
    local deadline=$((SECONDS + GRACE_SECONDS))
    kill -TERM "${running[@]}" 2>/dev/null || true
    while kill -0 "${running[@]}" 2>/dev/null && ((SECONDS < deadline)); do sleep 0.1; done
}

print_counters() {
    local node
    for ((node = 0; node < nodes; node++)); do
        awk -v node=$node '$1 == "eth0:" {
            print "node" node " eth0: sent " $10 " bytes, received " $2 " bytes"
        }' "/proc/${holders[node]}/net/dev"
    done >&2
}

# The first process of the PID namespace: when it exits, the kernel ends all the others.
inside() {
    local status=0
    holders=() running=()
    build_network
    start_job
    await_job || status=$?
    stop_job
    print_counters
    exit $status
}

outside() {
    local signal lifeline child status=0 interrupted=''
    find_isolation
    $check && exit
    local venv
    venv=$(dirname "$0")/../.venv/bin/python
    [[ -n ${PYTHON:-} ]] || { [[ -x $venv ]] && PYTHON=$venv || PYTHON=python3; }
    command -v "$PYTHON" >/dev/null || fail "PYTHON is $PYTHON, which cannot be run"
    # torchrun does this only for several ranks on a node, but here all nodes share the cores.
    export PYTHON OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

    # The inside stops when this pipe closes, as it does however this process ends.
    exec {lifeline}> >(exec setsid "${isolate[@]}" "$BASH" "$0" --inside "$@")
    child=$!
    for signal in 1 2 15; do
        trap "interrupted=$((128 + signal)); exec $lifeline>&-" $signal
    done
    wait $child || status=$?
    while [[ $interrupted ]] && kill -0 $child 2>/dev/null; do sleep 0.1; done
    exit "${interrupted:-$status}"
}

if [[ ${1:-} == --inside && $$ == 1 ]]; then
    parse "${@:2}"
    inside
fi
[[ $OSTYPE == linux* ]] || fail "needs Linux's network namespaces, but this is $OSTYPE" $UNAVAILABLE
PATH=$PATH:/usr/sbin:/sbin
parse "$@"
outside "$@"
