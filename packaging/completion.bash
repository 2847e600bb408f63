# shellcheck shell=bash
# Completion for qdist. The words come from the program's --help, so a new format or scheme needs no line here.

# _qdist_listed HEADINGS PROGRAM [COMMAND]: the first word of each row under these headings.
_qdist_listed() {
    "${@:2}" --help 2>/dev/null | sed -nE "/^($1)/,/^\$/s/^  (-., )?([^ ]+).*/\\2/p"
}

_qdist() {
    local program=${1/#\~\//$HOME/} current=$2 previous=$3 words
    # The shell splits --option=VALUE into three words.
    [[ $previous != = ]] || previous=${COMP_WORDS[COMP_CWORD - 2]}
    [[ $current != = ]] || current=
    COMPREPLY=()
    case $previous in
    --scheme) words=$(_qdist_listed 'Schemes|Mixes' "$program") ;;
    --to) [[ ${COMP_WORDS[1]} == marian-conv ]] || words=$(_qdist_listed Formats "$program") ;;
    --dtype) words='f32 f16 bf16' ;;
    --activations) words='int8 fp8' ;;
    --progress) words='auto bar lines none' ;;
    *)
        if ((COMP_CWORD == 1)); then
            words="$(_qdist_listed Commands "$program") --help --version"
        elif [[ $current == -* ]]; then
            words=$(_qdist_listed Options "$program" "${COMP_WORDS[1]}")
        fi
        ;;
    esac
    [[ -z ${words:-} ]] || mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}

complete -o default -F _qdist qdist
