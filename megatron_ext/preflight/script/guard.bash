# shellcheck shell=bash
# Every bash under --script sources this first, through BASH_ENV. Before each command it puts the
# stand-ins back in front, and looks for a launcher that is called past them, as by its path.
# It must leave no trace in the script's state: hence no =~, which sets BASH_REMATCH.
# `running.py` writes the values of _mx_folder, _mx_programs and _mx_pythons above these lines.
# shellcheck disable=SC2154

# Takes the command's text, and then the script's own "$@", which that text may use.
_mx_guard() {
    [[ -d $_mx_folder ]] || exit 1 # This shell has outlived the command that started it.
    [[ ${PATH-} == "$_mx_folder/bin:"* ]] || export PATH=$_mx_folder/bin:${PATH-}
    [[ ${PYTHONPATH-}: == "$_mx_folder/site:"* ]] ||
        export PYTHONPATH=$_mx_folder/site${PYTHONPATH:+:$PYTHONPATH}

    local IFS=$' \t\n' _mx_line=$1 _mx_rest="$1 " _mx_word _mx_name _mx_wrapper='' _mx_other_path=''
    shift
    while [[ $_mx_rest ]]; do
        _mx_word=${_mx_rest%% *}
        _mx_rest=${_mx_rest#* }
        _mx_word=${_mx_word//[\"\']/}
        case $_mx_word in
        PATH=* | -i) _mx_other_path=yes ;;
        PYTHONPATH=*) [[ -z $_mx_wrapper ]] || _mx_other_path=${_mx_other_path:-python} ;;
        -[vV]) [[ $_mx_wrapper != command ]] || return 0 ;;
        '' | *=* | -* | [0-9]*) ;;
        exec | nohup | env | setsid | timeout | stdbuf | nice | command) _mx_wrapper=$_mx_word ;;
        *[\(\)\`\;\&\|\<\>\\]*) return 0 ;;
        *'$'* | '~'*) # Only variables are left in it, and expanding those runs nothing.
            _mx_word=$(set +u; eval "echo $_mx_word") || return 0
            _mx_rest="${_mx_word//[\$~]/} $_mx_rest"
            ;;
        *) break ;;
        esac
        _mx_word=''
    done

    _mx_name=${_mx_word##*/}
    [[ $_mx_name != python3.[0-9]* || $_mx_name == *[!a-z0-9.]* ]] || _mx_name=python3
    [[ $_mx_name && $_mx_programs == *" $_mx_name "* ]] || return 0
    [[ $_mx_word != "$_mx_folder"/* ]] || return 0
    [[ $_mx_word == */* || $_mx_other_path == yes ]] || return 0
    if [[ -z $_mx_wrapper && $_mx_word != *[!A-Za-z0-9_./+@-]* ]]; then
        # A function comes before a file, even if its name is a path.
        eval "function $_mx_word { \"\$_mx_folder/stand-in\" $_mx_word \"\$@\"; }"
    elif [[ $_mx_other_path || $_mx_pythons != *" $_mx_name "* ]]; then
        # Any other is a Python, which asks the stand-in as it starts: see started_python.py.
        printf '%s' "$_mx_line" >"$_mx_folder/refused"
        kill -KILL 0
    fi
    return 0
}

set -o functrace
# The last word keeps $_ as it was.
trap '{ _mx_guard "$BASH_COMMAND" ${1+"$@"} "$_"; } 2>/dev/null' DEBUG
