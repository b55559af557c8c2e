from clickleaf.cli.main import main

main()
