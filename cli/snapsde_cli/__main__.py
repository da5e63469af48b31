from snapsde_cli.main import main

main()
