#!/usr/bin/env bash
# Run a torchrun job as several nodes on one machine, joined by links of a limited rate.
#
# Each node is a network namespace whose eth0 leads to a bridge in one more namespace. None has a
# name, and all processes live in a PID namespace, so the kernel removes it all when that ends.
#
# With --inner-rate each rank has a namespace too, with two links to bridges in its node's:
# eth0 leads to the node's eth0, and inner0 to the node's other ranks.
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: launch/nodes.sh [options] [--] [torchrun's options] script.py | -m module [arguments]

  --nodes N            how many nodes, at most 250 (default 2)
  --ranks-per-node N   ranks on each (default 1), or one number for each node, such as 2,1
  --rate RATE          of each node's link, each way: 1gbit (default), 2.5gbit, 100mbit, none
  --inner-rate RATE    of what each rank sends within its node; turns peer memory off
  --check              only find out whether namespaces can be made here

PYTHON names the interpreter (default: the checkout's .venv, else python3).
TEXT
}

fail() {
    echo "nodes.sh: $1" >&2
    exit "${2:-2}"
}

readonly UNAVAILABLE=69 SUBNET=10.0.0 NETWORK=10.0.0.0/8 MTU=9000 GRACE_SECONDS=10

# Prints an option's rate in kbit/s, or nothing for "none".
to_kbit() {
    if [[ ${2,,} =~ ^([0-9]{1,6})(\.([0-9]{1,3}))?([mg])bit$ ]]; then
        local thousandths=${BASH_REMATCH[3]}000 kbit
        kbit=$((10#${BASH_REMATCH[1]}${thousandths:0:3}))
        [[ ${BASH_REMATCH[4]} == m ]] || kbit=$((kbit * 1000))
        ((kbit >= 1000 && kbit <= 400000000)) || fail "$1 goes from 1mbit to 400gbit, not $2"
        echo $kbit
    elif [[ $2 != none ]]; then
        fail "$1 takes a value such as 1gbit, 100mbit or none, but got $2"
    fi
}

parse() {
    nodes='' ranks=1 rate=1gbit inner_rate=none check=false
    while (($#)); do
        case $1 in
            --nodes=* | --ranks-per-node=* | --rate=* | --inner-rate=*)
                set -- "${1%%=*}" "${1#*=}" "${@:2}"
                ;;
        esac
        case $1 in
            --nodes) nodes=${2:-nothing} ;;
            --ranks-per-node) ranks=${2:-nothing} ;;
            --rate) rate=${2:-nothing} ;;
            --inner-rate) inner_rate=${2:-nothing} ;;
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

    kbit=$(to_kbit --rate "$rate") || exit
    inner_kbit=$(to_kbit --inner-rate "$inner_rate") || exit
    [[ ! $inner_kbit || ! " ${job[*]} " =~ \ (--no[-_]python|--run[-_]path)\  ]] ||
        fail "--inner-rate must start each rank's Python, which ${BASH_REMATCH[1]} prevents"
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

# A namespace is known by the process that holds it open. This leaves a new one's in $!.
new_namespace() { read -r < <(exec unshare --net sh -c 'echo; exec sleep infinity'); }

within() { nsenter --target "$1" --net "${@:2}"; }

# Arguments: a namespace, its interface, and the rate in kbit/s, which is empty for no limit.
limit() {
    [[ $3 ]] || return 0
    # A burst of 0.5 ms covers the timer's delays, and one of 80 kB saves splitting offloaded
    # packets. But a burst passes at once, so a slow link gets only 2 ms, or two frames.
    local burst=$(($3 / 4 < 80000 ? $3 / 4 : 80000))
    ((burst > $3 / 16)) || burst=$(($3 / 16))
    ((burst > 20000)) || burst=20000
    # The queue is too long to drop packets, whose repetition would inflate the counters.
    within "$1" tc qdisc add dev "$2" root tbf rate "$3kbit" burst $burst limit 256m
}

add_bridge() {
    within "$1" ip link add "$2" up mtu $MTU type bridge mcast_snooping 0
}

# Arguments: a namespace, its bridge and a new port; then a namespace and its new interface.
plug_in() {
    within "$1" ip link add "$3" mtu $MTU type veth peer name "$5" mtu $MTU netns "$4"
    within "$1" ip link set "$3" master "$2" up
    within "$4" ip link set "$5" up
}

# Arguments: a namespace, its interface, its address, and the network that the interface leads to.
add_address() {
    within "$1" ip address add "$3/${4#*/}" dev "$2"
    # Linux's default, where the kernel has it: a host's BBR would pace below the link's rate.
    within "$1" ip route replace "$4" dev "$2" congctl cubic 2>/dev/null || true
    # Traffic to a namespace's own address takes lo, where it is neither limited nor counted.
    within "$1" ip link set lo up
}

# torch's store looks up every peer's name, and warns if there is none.
name_address() { printf "%s $2\n" {,::ffff:}"$1" >>"$hosts"; }

# gloo does not choose its connections' source addresses, so only namespaces tell ranks apart.
build_ranks() {
    local node=$1 home=${holders[$1]} rank holder address
    add_bridge $home outer
    add_bridge $home inner
    within $home ip link set eth0 master outer
    for ((rank = 0; rank < ${ranks_on[node]:-$ranks}; rank++)); do
        new_namespace
        holder=$! address=10.$((node + 1)).$((rank / 250)).$((rank % 250 + 1))
        rank_holders[node]+="$holder "
        plug_in $home outer outer$rank $holder eth0
        plug_in $home inner inner$rank $holder inner0
        add_address $holder eth0 $address $NETWORK
        add_address $holder inner0 $address 10.$((node + 1)).0.0/16
        limit $holder inner0 "$inner_kbit"
        name_address $address node$node-rank$rank
    done
}

build_network() {
    local node hosts interface=eth0
    hosts=$(mktemp)
    add_bridge $$ switch
    for ((node = 0; node < nodes; node++)); do
        new_namespace
        holders[node]=$!
        plug_in $$ switch port$node ${holders[node]} eth0
        limit ${holders[node]} eth0 "$kbit"
        limit $$ port$node "$kbit"
        if [[ $inner_kbit ]]; then
            build_ranks $node
            interface=outer
        fi
        add_address ${holders[node]} $interface $SUBNET.$((node + 1)) $NETWORK
        name_address $SUBNET.$((node + 1)) node$node
    done
    # The mount is private.
    cat /etc/hosts >>"$hosts" && mount --bind "$hosts" /etc/hosts || true
    rm "$hosts"
}

start_job() {
    local node
    if [[ $inner_kbit ]]; then
        # torchrun starts PYTHON_EXEC in Python's place, which leads to enter_rank.
        PYTHON_EXEC=$(realpath "$0")
        export PYTHON_EXEC FP8COMM_PEER_MEMORY=0 NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1
        export FP8COMM_BENCH_RATE=$rate FP8COMM_BENCH_INNER_RATE=$inner_rate
    fi
    for ((node = 0; node < nodes; node++)); do
        FP8COMM_NODE=node$node NCCL_HOSTID=node$node NODES_SH_HOLDERS=${rank_holders[node]:-} \
            GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0 NCCL_NET=Socket \
            nsenter --target "${holders[node]}" --net "$PYTHON" -m torch.distributed.run \
            --nnodes "$nodes" --node-rank $node --nproc-per-node "${ranks_on[node]:-$ranks}" \
            --master-addr $SUBNET.1 --master-port 29500 "${job[@]}" </dev/null &
        running[node]=$!
    done
}

enter_rank() {
    read -ra holders <<<"$NODES_SH_HOLDERS"
    unset NODES_SH_HOLDERS PYTHON_EXEC
    exec nsenter --target "${holders[LOCAL_RANK]}" --net "$PYTHON" "$@"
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
    holders=() rank_holders=() running=()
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

[[ ! ${NODES_SH_HOLDERS:-} || ! ${LOCAL_RANK:-} ]] || enter_rank "$@"
if [[ ${1:-} == --inside && $$ == 1 ]]; then
    parse "${@:2}"
    inside
fi
[[ $OSTYPE == linux* ]] || fail "needs Linux's network namespaces, but this is $OSTYPE" $UNAVAILABLE
PATH=$PATH:/usr/sbin:/sbin
parse "$@"
outside "$@"
