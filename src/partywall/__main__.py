from partywall.cli.main import main

main()
