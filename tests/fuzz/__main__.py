from fuzz.campaign import main

main()
