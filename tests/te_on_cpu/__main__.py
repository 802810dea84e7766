from tests.te_on_cpu import install

if __name__ == "__main__":
    install()
    from megatron_ext.cli import main

    main()
