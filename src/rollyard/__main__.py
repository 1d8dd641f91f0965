from rollyard.cli.app import main

main()
